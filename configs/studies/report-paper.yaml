# lightning-merge study --config report-paper
# Tables 5.1 to 5.4 of Paikrao (2026), on RoBERTa-base. For a GPU. The report gives no training settings, and no prior for
# the Laplacian merge, so those are ours. Its sweeps are selected here on rows held out of training.
title: WUDI, its graph-based variants and its baselines on five GLUE experts
out: out/report-paper
base: FacebookAI/roberta-base
finetune: {lr: 2.0e-5, max_length: 128, weight_decay: 0.1, checkpoint_every: 2000, trainer: {max_epochs: 10}}
experts: {cola: {}, sst2: {}, mnli: {}, qqp: {}, stsb: {}}
rows:
  Weight average: {merge: {method: average}, published: {mean: 36.70, worst: 6.03}}
  Task arithmetic:
    merge: {method: task_arithmetic}
    grid: {merge.method.scale: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]}
    select: true
    published: {mean: 62.51, worst: 12.12}
  Task arithmetic at 0.8: {merge: {method: {name: task_arithmetic, scale: 0.8}}, published: {mean: 59.62, worst: 3.34}}
  TIES: {merge: {method: {name: ties, density: 0.1, scale: 0.7}}, published: {mean: 42.80, worst: -34.63}}
  WUDI: {merge: {method: wudi}, published: {mean: 88.67, worst: 65.93}}
  WUDI with boosting: {merge: {method: {name: wudi, boost: 0.01}}, published: {mean: 88.83, worst: 66.28}}
  Laplacian:
    merge: {method: laplacian}
    grid: {merge.method.strength: [0.0, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 50.0]}
    select: true
    published: {mean: 63.48, worst: 8.22}
  Uniform weights: {merge: {method: {weight_lr: 0}}, published: {movement: 0, mean: 88.463}}
  Near-uniform weights: {merge: {method: {weight_lr: 1.0e-5}}, published: {movement: 0.0003, mean: 88.461}}
  No graph: {merge: {method: {strength: 0}}, published: {movement: 0.0443, mean: 87.283}}
  Cosine graph at 0.01: {merge: {method: {strength: 0.01}}, published: {movement: 0.0390, mean: 87.339}}
  Cosine graph at 0.1: {merge: {method: {strength: 0.1}}, published: {movement: 0.0187, mean: 88.063}}
  Cosine graph at 0.5: {published: {movement: 0.0072, mean: 88.260}}
  Cosine graph at 1: {merge: {method: {strength: 1}}, published: {movement: 0.0042, mean: 88.257}}
  Global cosine graph: {merge: {method: {graph: global_cosine}}, published: {movement: 0.0038, mean: 88.267}}
  Averaged cosine graph: {merge: {method: {graph: averaged_cosine}}, published: {movement: 0.0040, mean: 88.267}}
  SAR graph: {merge: {method: {graph: sar}}, published: {movement: 0.0009, mean: 88.372}}
  Bounded at 0.01: {merge: {method: {weighting: bounded, epsilon: 0.01, strength: 0}}, published: {movement: 0.0044, mean: 88.459}}
  Bounded at 0.05: {merge: {method: {weighting: bounded, epsilon: 0.05, strength: 0}}, published: {movement: 0.0220, mean: 88.168}}
# A row whose method has no name starts from this one. As in the papers, the WUDI rows merge only linear weights, and leave
# embeddings, norms and biases at the base.
merge: {method: {name: adaptive_wudi}, others: base}
sections:
  "Table 5.1: baselines": [Weight average, Task arithmetic, Task arithmetic at 0.8, TIES, WUDI, WUDI with boosting]
  "Table 5.2: the Laplacian merge": [Laplacian, Task arithmetic, WUDI]
  "Table 5.3: adaptive WUDI":
    - Uniform weights
    - Near-uniform weights
    - No graph
    - Cosine graph at 0.5
    - Global cosine graph
    - Averaged cosine graph
    - SAR graph
    - Bounded at 0.01
    - Bounded at 0.05
  "Table 5.4: the graph's strength λ": [No graph, Cosine graph at 0.01, Cosine graph at 0.1, Cosine graph at 0.5, Cosine graph at 1]
