"""What runs in a worker's main process: the gate in front of the pool."""
