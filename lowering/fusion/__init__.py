"""Fusion: which values are kept in memory (`stages`), which share a kernel (`groups`), over which axes."""
