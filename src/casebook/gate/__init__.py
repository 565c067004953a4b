"""Whether an upgrade is safe: `casebook compare` and `casebook bisect`."""
