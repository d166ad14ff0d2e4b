"""The CPU back end: layouts, tiling, the tuned kernels, and the code that runs them on threads."""
