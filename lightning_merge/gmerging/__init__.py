"""G-Merging: a coarse merge of molecular experts, with a routed adapter for each."""
