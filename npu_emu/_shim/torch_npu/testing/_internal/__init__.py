"""Bases for torch's own tests."""
