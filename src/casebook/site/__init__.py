"""Builds the book from the cases and the stored runs. It executes no case."""
