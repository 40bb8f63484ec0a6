# lightning-merge study --config poster-gcn-paper
# The G-Merging poster's comparison for GCN, with Hu et al.'s 100 epochs for each expert. For a GPU.
# The poster gives no baseline settings and no number of steps, so those are ours.
title: G-Merging and its baselines on eight GCN experts
out: out/poster-gcn-paper
base: gcn_supervised_contextpred
experts: {tox21: {}, toxcast: {}, sider: {}, clintox: {}, bbbp: {}, bace: {}, hiv: {}, muv: {}}
gmerge: {steps: 5000, refit: false}
seeds: [0, 1, 2, 3, 4]
rows:
  Pretrained: {merge: {method: pretrained}, published: {mean score: 61.1}}
  Multi-task learning: {merge: {method: {name: multitask, steps: 20000}}, published: {mean score: 69.0}}
  Weight average: {merge: {method: average}, published: {mean score: 63.8}}
  Task arithmetic: {merge: {method: {name: task_arithmetic, scale: 0.11}}, published: {mean score: 63.9}}
  TIES: {merge: {method: ties}, grid: {merge.method.scale: [0.1, 0.3, 0.5, 1.0]}, select: true, published: {mean score: 61.7}}
  EMR: {merge: {method: emr}, published: {mean score: 66.4}}
  AdaMerging: {merge: {method: {name: adamerging, scale: 0.11, steps: 2000}}, published: {mean score: 58.7}}
  Twin: {merge: {method: {name: twin, scale: 0.11}}, published: {mean score: 61.5}}
  G-Merging-s: {gmerge: {}, evaluate: {router: {enabled: false}}, published: {mean score: 68.8}}
  G-Merging: {gmerge: {}, published: {mean score: 68.9}}
  G-Merging-s, refitted: {gmerge: {refit: true}, evaluate: {router: {enabled: false}}}
  G-Merging, refitted: {gmerge: {refit: true}}
  Top-k: {gmerge: {}, grid: {evaluate.router.top_k: [1, 2, 3, 4, 5, 6, 7, 8]}}
  Scale λ:
    evaluate: {router: {enabled: false}}
    grid: {gmerge.method.scale: [0.0, 0.05, 0.11, 0.15, 0.2, 0.3]}
  Both losses: {gmerge: {}, evaluate: {router: {enabled: false}}}
  No TWD loss: {gmerge: {twd_weight: 0}, evaluate: {router: {enabled: false}}}
  No embedding loss: {gmerge: {md_weight: 0}, evaluate: {router: {enabled: false}}}
sections:
  Methods: [Pretrained, Multi-task learning, Weight average, Task arithmetic, TIES, EMR, AdaMerging, Twin, G-Merging-s, G-Merging]
  With refitted heads: ["G-Merging-s, refitted", "G-Merging, refitted"]
  The router's top-k: [Top-k]
  The effect of λ:
    text: λ scales the sum of task vectors under the adapters. At 0, nothing is merged. The router is off.
    rows: [Scale λ]
  Ablations:
    text: The router is off. Task arithmetic is the model without adapters.
    rows: [Both losses, No TWD loss, No embedding loss, Task arithmetic]
