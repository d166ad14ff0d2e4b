"""Adapters for MindSpore's primitives. Importing this package registers them."""
