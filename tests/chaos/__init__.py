"""Seeded faults under a mixed load, and a checker that trusts only the tasks' own journal.

Run a round of any size with `python -m tests.chaos --help`.
"""
