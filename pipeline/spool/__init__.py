"""The spool, which is the folder of batches that recorders write, as its readers see it."""
