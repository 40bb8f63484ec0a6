"""The merge methods that run on data after a first, data-free stage."""
