"""A ring on a Redis server."""
