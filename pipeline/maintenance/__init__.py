"""Keeping a store small and quick: compaction, retention, replay and checks."""
