"""Poses problems to a model and scores its responses, for every trainer and for `eval`."""
