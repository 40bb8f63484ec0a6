"""Fine-tuning experts, and pre-training a molecular base."""
