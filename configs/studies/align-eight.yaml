# lightning-merge study --config align-eight
# The data-free rows of align-five, on eight experts with another seed.
extends: align-five
title: Merging and aligning eight MiniLM experts
out: out/align-eight
finetune: {seed: 1, head_seed: 1, max_train_examples: 8000}
experts: {cola: {trainer: {max_epochs: 3}}, mrpc: {}, qnli: {max_train_examples: 3000}, rte: {}}
evaluate: {max_examples: 500}
rows:
  Aligned with no data, one pooler: null
  RegMean on texts: null
  Fisher on texts: null
  Aligned on texts: null
  Control on texts: null
