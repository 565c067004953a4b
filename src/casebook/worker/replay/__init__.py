"""Makes a call or a compiled graph again, away from the script that it came from."""
