"""What data looks like: models, settings, Arrow schemas and attribute names."""
