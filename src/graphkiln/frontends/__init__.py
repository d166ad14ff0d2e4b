"""Translations from each source format into ops."""
