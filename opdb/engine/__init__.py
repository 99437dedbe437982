"""Selects cases, plans their samples, and runs them."""
