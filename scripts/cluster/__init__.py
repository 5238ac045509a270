"""Runs on Slurm: the batch script, the processes that it starts, and a cluster to run them on."""
