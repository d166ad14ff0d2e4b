"""The data sink, checkpoints and MPI ranks."""
