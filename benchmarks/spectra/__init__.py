"""Gradient spectra: their speed, the findings of the paper, the classic metrics, and what selection buys."""
