"""Molecules: their features, splits and public data sets."""
