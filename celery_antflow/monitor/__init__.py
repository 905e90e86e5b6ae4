"""Seeing and steering: status, the command line, the Flower page and metrics."""
