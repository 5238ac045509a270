"""Models as they lie on disk and on the Hub."""
