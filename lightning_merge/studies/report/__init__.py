"""A study's record as tables, charts and pages."""
