"""From sources of text to the batch of step k. Free of torch."""
