"""Readers and upgrades for the formats of earlier releases. Only the functions that open a place call them."""
