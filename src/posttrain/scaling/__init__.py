"""Scaling laws: reading runs, fitting, forecasting and planning. Start at `laws.py` and `fitting.py`.

Nothing is imported here, so that `--help` can read the settings without waiting for scipy.
"""
