"""Deploys: at most three at once, and one at a time in each environment."""
