"""The convolutions and pools that are no plain GEMM, and the choice among them."""
