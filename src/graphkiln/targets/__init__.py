"""Back ends: what turns groups of operators into kernels for one kind of processor."""
