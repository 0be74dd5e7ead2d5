"""Chip profiles: their schema, their files and their tables."""
