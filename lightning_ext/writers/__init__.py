"""The writers layer."""
