"""Fits a merged text model to its experts, without labels."""
