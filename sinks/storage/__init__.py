"""The store's files: a Delta table of Parquet, in a folder or a bucket."""
