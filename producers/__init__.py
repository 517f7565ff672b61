"""All that makes spans. What runs inside the recorded program is plain Python."""
