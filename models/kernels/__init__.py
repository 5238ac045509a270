"""The operations that differ by device, each behind one signature."""
