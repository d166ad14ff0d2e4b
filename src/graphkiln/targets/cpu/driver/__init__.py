"""The native runtime, in the kernel language, and the table of a plan that it interprets.

The runtime is the same in every image, so only kernels are compiled for a model.
"""
