"""Branches, loops, variables, and sizes that depend on data."""
