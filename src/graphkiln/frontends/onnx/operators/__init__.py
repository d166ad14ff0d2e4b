"""The translation of each operator into ops, one family a file. The registry gathers those of every file here."""
