"""The parts that the callbacks are made of."""
