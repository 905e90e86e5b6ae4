"""From `delay()` to a stored call: headers, records, and the fall-back to the broker."""
