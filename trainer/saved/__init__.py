"""A trained or published model in one process: to read, compare and export."""
