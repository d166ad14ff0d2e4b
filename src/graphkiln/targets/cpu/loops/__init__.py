"""Kernels for fused loop nests."""
