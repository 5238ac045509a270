"""Optimizers over local shards, and the learning-rate schedule."""
