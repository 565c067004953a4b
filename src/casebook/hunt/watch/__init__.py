"""Runs a user's script on a stack, and gathers what its operators did. `check-upgrade` builds on it too."""
