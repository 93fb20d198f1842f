"""Accumulation windows, resuming and ranks, for both the modules and the callbacks."""
