"""Axes and sample families, for an op with samples of its own."""

from opdb.model.families import axis, family, fragile, invalid, option, require

__all__ = ["axis", "family", "fragile", "invalid", "option", "require"]
