"""Molecules: their features and splits."""
