"""Runs calls in the pool, and reports how they end."""
