"""Hydra configs. Hydra finds them through this package."""
