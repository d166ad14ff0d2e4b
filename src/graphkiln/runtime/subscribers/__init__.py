"""Watching runs. Nothing here is imported until it is asked for."""
