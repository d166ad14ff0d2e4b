"""The adapters of MindIR's operators, one family a file. The registry gathers those of every file here."""
