"""One short file for each command: the public functions."""
