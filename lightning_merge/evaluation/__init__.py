"""One evaluator for text and molecules."""
