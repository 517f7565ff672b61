"""SQL on a store: the DuckDB connection, the views, and the filters that select rows."""
