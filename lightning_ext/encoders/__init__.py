"""The encoders layer."""
