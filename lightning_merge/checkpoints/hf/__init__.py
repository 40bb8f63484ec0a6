"""Checkpoints of Hugging Face's transformers. No other folder touches that library's internals."""
