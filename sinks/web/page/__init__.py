"""The web page: its files in static/, and the queries behind each of its screens."""
