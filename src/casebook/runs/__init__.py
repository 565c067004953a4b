"""The stored format of a run, its store, and publishing."""
