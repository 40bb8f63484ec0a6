"""Text: its tokens, splits and GLUE."""
