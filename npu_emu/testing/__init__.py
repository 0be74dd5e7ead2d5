"""Tools for testing code that runs on an NPU."""
