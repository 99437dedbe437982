"""Measurements of what the suite catches and how fast it runs. Not installed with the package."""
