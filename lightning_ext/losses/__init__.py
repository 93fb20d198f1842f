"""The losses layer."""
