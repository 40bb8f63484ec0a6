"""Runs many merges from one config, and reports on them."""
