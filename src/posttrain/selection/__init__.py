"""Data quality: gradient spectra and the classic metrics, and choosing and comparing rows by them."""
