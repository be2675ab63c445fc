"""Rows in a Parquet file."""
