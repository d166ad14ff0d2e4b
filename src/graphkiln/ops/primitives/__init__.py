"""The primitives that kernels are generated from, each with its type rule and its meaning in NumPy."""
