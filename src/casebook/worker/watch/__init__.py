"""Sits beneath a user's script, and has its calls judged or measured."""
