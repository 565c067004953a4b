"""One module per command, named for it. Each has a function `command`, and imports its work inside it."""
