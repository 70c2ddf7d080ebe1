"""From run folders, tables and other trainers' logs to the points that a law is fitted to."""

from posttrain.scaling.reading.measurements import Measurements, Rejected, Request, read_measurements

__all__ = ["Measurements", "Rejected", "Request", "read_measurements"]
