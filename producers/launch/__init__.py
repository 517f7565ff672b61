"""What `gputrail run` puts into a job so that it records with no change to its code."""
