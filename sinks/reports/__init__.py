"""The reports. Each runs SQL on the views and lays the result out for a reader.

To add one, put its logic in a view (sinks/query/views), and write a module here that prints that
view: top.py is a short example. Then write its command in src/gputrail/cli, list that in main.py
there, and give it a row in docs/commands.md.
"""
