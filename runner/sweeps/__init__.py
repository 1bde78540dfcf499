"""Sweeps: many trials in parallel, a search among them, and their summary."""
