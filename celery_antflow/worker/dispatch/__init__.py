"""Shares out a worker's free slots, and exchanges calls with the store."""
