"""Run a step again, record it operation by operation, and say where something arose in it."""
