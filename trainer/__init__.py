"""Configuration, building the parts of a run, and the training loop."""
