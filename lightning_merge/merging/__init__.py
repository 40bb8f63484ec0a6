"""The merge engine."""
