"""Stored data in the forms that other tools read. Each export is a query, streamed to a file."""
