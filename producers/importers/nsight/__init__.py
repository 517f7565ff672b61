"""The importer of Nsight Systems' reports and SQLite exports."""
