"""What a run measures, shows and records."""
