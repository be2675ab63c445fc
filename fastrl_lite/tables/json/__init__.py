"""JSON and JSON Lines: a file that others may append to, its objects, and those as a table."""
