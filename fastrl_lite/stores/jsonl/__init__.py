"""Rows in a JSON Lines file."""
