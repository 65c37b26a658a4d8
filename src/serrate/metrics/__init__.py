"""Metrics over a whole set of rows, and over ranks."""
