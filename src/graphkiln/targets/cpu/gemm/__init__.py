"""Matrix multiplication, which also runs most convolutions."""
