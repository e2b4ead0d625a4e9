"""The passes. Each is a function from valid IR to valid IR."""
