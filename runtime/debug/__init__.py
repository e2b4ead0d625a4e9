"""What watches a run: the debug levels' output, and the check for NaNs."""
