"""The back ends of a buffer: packed rows under keys that only grow, in memory, in a directory or on Redis."""
