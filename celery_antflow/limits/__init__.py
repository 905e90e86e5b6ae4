"""The limits that users declare, and what a call asks of each."""
