"""The callbacks layer."""
