"""Paddle's CI failure summary and disable list: their formats, and the pytest plugins that use them."""
