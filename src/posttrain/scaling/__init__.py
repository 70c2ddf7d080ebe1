"""Scaling laws. `laws` declares them, and `fitting`, `forecasting` and `planning` put them to use.

Runs are read in three stages: `sources` makes tables, `columns` finds their numbers, and `measurements` makes
points.
"""
