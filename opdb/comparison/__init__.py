"""Holds a result to the reference's: its structure, its values and its rounding."""
