"""What all training shares: Trainers, ranks, batches and resuming."""
