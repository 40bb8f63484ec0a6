# lightning-merge study --config align-roberta
# Alignment, and tables 5.1 and 5.2 of Paikrao (2026), on briefly trained RoBERTa-base experts.
title: Merging and aligning five RoBERTa-base experts
out: out/align-roberta
base: FacebookAI/roberta-base
finetune: {lr: 3.0e-5, batch_size: 16, max_length: 128, max_train_examples: 2000, trainer: {max_epochs: 1, limit_val_batches: 4}}
experts: {cola: {max_train_examples: 6000}, sst2: {}, mnli: {max_train_examples: 3500}, qqp: {}, stsb: {}}
evaluate: {max_examples: 400}
selection_examples: 100
rows:
  Weight average: {merge: {method: average}, published: {mean: 36.70, worst: 6.03}}
  Task arithmetic:
    merge: {method: task_arithmetic}
    grid: {merge.method.scale: [0.4, 0.6, 0.8]}
    select: true
    published: {mean: 62.51, worst: 12.12}
  Task arithmetic at 0.8: {merge: {method: {name: task_arithmetic, scale: 0.8}}, published: {mean: 59.62, worst: 3.34}}
  TIES: {merge: {method: {name: ties, density: 0.1, scale: 0.7}}, published: {mean: 42.80, worst: -34.63}}
  wudi: {merge: {method: wudi, others: base}, published: {mean: 88.67, worst: 65.93}}
  wudi with boosting: {merge: {method: {name: wudi, boost: 0.01}, others: base}, published: {mean: 88.83, worst: 66.28}}
  Laplacian:
    merge: {method: laplacian}
    grid: {merge.method.strength: [0.1, 10.0]}
    select: true
    published: {mean: 63.48, worst: 8.22}
  ace: {merge: {method: ace}}
  two_sided: {merge: &best {method: two_sided}}
  RegMean on texts: {merge: {method: regmean}}
  Aligned with no data: {merge: *best, align: {}}
  Aligned with no data, own biases: {merge: *best, align: {own_biases: true}}
  Aligned on texts: {merge: *best, align: {texts: true}}
  Control with no data: {merge: {method: pretrained}, align: {}}
