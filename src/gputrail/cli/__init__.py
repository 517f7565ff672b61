"""The `gputrail` command. Each subcommand parses its arguments and calls the library."""
