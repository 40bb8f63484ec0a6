"""Defaults that several commands, or a command and its module, share."""

SHARD_SIZE = "5GB"
INFERENCE_BATCH = 64
TRAINING_BATCH = 32
ALIGNING_BATCH = 8  # for each task
CHECKPOINT_EVERY = 100  # steps, for the short trainings that follow a merge
LONG_CHECKPOINT_EVERY = 500  # for fine-tuning and pre-training
TEXT_LR, MOLECULE_LR = 2e-5, 1e-3

# G-Merging
COARSE_METHOD, COARSE_OTHERS = "task_arithmetic", "mean"
ADAPTER_RANK, ADAPTER_STEPS, ADAPTER_LR, LOSS_WEIGHT = 5, 250, 0.01, 1.0
