"""The adapters of ATen operators, one family a file. The registry gathers those of every file here."""
