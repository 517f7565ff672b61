"""A regular package, so that no installed one called `tests` is found in its place."""
