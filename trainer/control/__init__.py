"""How a run's processes start, stop and fail, and the folder that they hold."""
