"""Limits on tasks: the decorator, keys from arguments, and limits for one call."""
