"""A dry run: the real step, traced on fake tensors as ranks of a cluster that is not there."""
