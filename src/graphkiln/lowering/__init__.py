"""From a graph to launches of kernels over buffers, for any back end."""
