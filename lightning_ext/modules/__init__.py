"""The modules layer."""
