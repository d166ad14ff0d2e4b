"""Loading and running compiled models. It needs NumPy and the C library, and nothing of the compiler."""
