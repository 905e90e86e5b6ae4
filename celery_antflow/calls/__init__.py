"""Import paths that stored pickles name, in messages and in beat's schedule."""
