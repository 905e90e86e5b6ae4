"""Takes limited calls from the broker into the store."""
