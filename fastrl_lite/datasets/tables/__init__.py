"""Each kind of container, read into columns. Nothing here knows what a column means."""
