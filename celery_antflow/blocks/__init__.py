"""Limits on a block of code, which waits in its own thread or coroutine."""
