"""Whether an upgrade is safe: `compare`, `bisect` and `check-upgrade`."""
