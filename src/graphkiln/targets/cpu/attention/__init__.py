"""Tiled attention."""
