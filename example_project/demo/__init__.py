"""What `scripts/demo` runs. None of it is needed to use the example."""
