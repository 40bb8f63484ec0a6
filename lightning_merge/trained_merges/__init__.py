"""The merge methods that train on data after a first, data-free stage."""
