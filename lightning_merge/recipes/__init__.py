"""mergekit's YAML recipes, run by our engine."""
