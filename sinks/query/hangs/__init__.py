"""Works out the rows of the views `hangs` and `past_hangs`.

Following waits through a graph is no job for SQL, so these two views select from tables that are
computed here, each time that a query names one. table.py is the entry point:

- evidence.py reads the store into the types of ranks.py.
- episodes.py chooses the processes that stalled or failed together.
- verdicts.py gives each its role, from waits.py, mismatches.py and endings.py.
- pauses.py decides whether that is a hang.
"""
