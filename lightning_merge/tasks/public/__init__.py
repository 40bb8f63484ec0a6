"""The public data sets that are built in."""
