"""Runs a user's script on a stack, and gathers what its operators did. `hunt` and `check-upgrade` both build on it."""
