"""Reading checkpoints lazily, and writing weights tensor by tensor."""
