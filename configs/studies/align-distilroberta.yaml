# lightning-merge study --config align-distilroberta
# The main rows of align-five, on briefly trained experts of another base.
extends: align-five
title: Merging and aligning five DistilRoBERTa experts
out: out/align-distilroberta
base: distilbert/distilroberta-base
finetune: {lr: 5.0e-5, batch_size: 16, max_train_examples: 2000}
experts: {cola: {max_train_examples: 4000, trainer: {max_epochs: 1}}, mnli: {max_train_examples: 3000}}
evaluate: {max_examples: 400}
rows:
  Aligned with no data, one pooler: null
  RegMean with no data: null
  Fisher on texts: null
  Control on texts: null
  # RoBERTa's classifiers use no pooler.
  wudi, own poolers: null
  two_sided, own poolers: null
