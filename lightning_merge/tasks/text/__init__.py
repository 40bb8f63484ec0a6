"""Text: its tokens, words and splits."""
