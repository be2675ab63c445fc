"""Arrow and Parquet: columns as NumPy arrays, a Parquet file in batches, and either as a table."""
