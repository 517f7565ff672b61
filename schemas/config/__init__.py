"""What users configure: settings, retention and topology files."""
