"""A merged model on disk, and its record."""
