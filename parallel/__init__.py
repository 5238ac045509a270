"""Spreads a single-device model over a mesh of ranks."""
