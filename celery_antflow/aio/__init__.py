"""Asyncio: the event loop of a process, and the pool that runs tasks on it."""
