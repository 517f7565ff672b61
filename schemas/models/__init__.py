"""The values that gputrail's functions and commands take and return."""
