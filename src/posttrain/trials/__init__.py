"""Many training runs from one command: sweeps, and trials of the ways to choose data."""
