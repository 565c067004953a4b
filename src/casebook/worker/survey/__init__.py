"""Checks one call of any length against a short call in float64, so that no large reference is needed."""
