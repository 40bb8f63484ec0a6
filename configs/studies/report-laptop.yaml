# lightning-merge study --config report-laptop
# The same tables on a CPU: MiniLM experts, thinner sweeps, and adaptive WUDI in a fifth of the steps at five times the rates.
extends: report-paper
out: out/report-laptop
base: sentence-transformers/all-MiniLM-L6-v2
finetune: {head_seed: 0, lr: 1.0e-4, weight_decay: null, checkpoint_every: null, max_train_examples: 14000, trainer: {max_epochs: 1}}
experts: {cola: {trainer: {max_epochs: 5}}}
merge: {method: {steps: 60, lr: 1.0e-4, weight_lr: 0.05}}
evaluate: {max_examples: 500}
selection_examples: 300
rows:
  Task arithmetic: {grid: {merge.method.scale: [0.3, 0.5, 0.6, 0.7, 0.8]}}
  Laplacian: {grid: {merge.method.strength: [0.0, 0.1, 1.0, 10.0, 50.0]}}
  No graph, 300 steps:
    merge: {method: {strength: 0, <<: &full {steps: 300, lr: 2.0e-5, weight_lr: 0.01}}}
    published: {movement: 0.0443, mean: 87.283}
  Cosine graph at 0.5, 300 steps: {merge: {method: *full}, published: {movement: 0.0072, mean: 88.260}}
  SAR graph, 300 steps: {merge: {method: {graph: sar, <<: *full}}, published: {movement: 0.0009, mean: 88.372}}
