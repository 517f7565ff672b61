"""POST /api/sql, and the sandbox in which its queries run."""
