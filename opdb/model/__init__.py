"""Ops, samples, cases, findings and verdicts, as data."""
