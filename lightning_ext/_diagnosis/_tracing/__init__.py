"""Follow one step, operation by operation, and say where something arose in it."""
