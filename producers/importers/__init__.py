"""Importers, which turn trace files into OTLP messages. Each format has a folder here.

To add one, copy the two functions of chrome/chrome_trace.py: `matches` recognises a file by its
first bytes, and `load` adds its events to a native.Trace (nsight/tables.py does that from Python).
Then list them in FORMATS in formats.py. Unpacking, labels, ids and duplicates are handled for you.
"""
