"""What `myelin bench` times, and how."""
