"""Scores training rows by gradient spectra and the classic metrics. Start reading at `scoring.py`."""
