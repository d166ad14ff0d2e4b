"""MindSpore's MindIR files."""
