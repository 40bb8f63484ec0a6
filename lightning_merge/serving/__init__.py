"""Stored models, opened for inference."""
