"""Everything that differs between devices: one small class each."""
