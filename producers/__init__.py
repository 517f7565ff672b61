"""All that makes spans. It runs inside the recorded program, so it is plain Python."""
