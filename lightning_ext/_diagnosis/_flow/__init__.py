"""Weigh what several steps show of each parameter's gradient, and word the findings."""
