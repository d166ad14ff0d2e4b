"""The adapters of ATen operators. Importing this fills the registry."""
