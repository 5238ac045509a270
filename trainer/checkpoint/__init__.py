"""Saving and restoring the state of a run, on any layout."""
