"""Sending calls and waiting for them from an event loop, with no thread for each waiter."""
