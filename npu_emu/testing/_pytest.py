"""The pytest plugin. It does nothing unless asked."""
