"""The worker's stages. Each takes Arrow batches and returns Arrow batches."""
