"""Rows and tasks in SQLite and PostgreSQL tables."""
