# lightning-merge study --config poster-gcn-laptop
# The same comparison on a CPU: fewer epochs, steps and seeds, and thinner sweeps.
extends: poster-gcn-paper
out: out/poster-gcn-laptop
finetune: {head_seed: 0, trainer: {max_epochs: 30}}
experts:
  tox21: {trainer: {max_epochs: 25}}
  toxcast: {trainer: {max_epochs: 25}}
  hiv: {trainer: {max_epochs: 6}}
  muv: {trainer: {max_epochs: 3}}
gmerge: {steps: 250}
seeds: [0, 1, 2]
rows:
  Multi-task learning: {merge: {method: {steps: 250}}}
  TIES: {grid: {merge.method.scale: [0.3, 1.0]}}
  AdaMerging: {merge: {method: {steps: 100}}}
  G-Merging-s, refitted: {seeds: [0]}
  G-Merging, refitted: {seeds: [0]}
  Top-k: {seeds: [0], grid: {evaluate.router.top_k: [2, 4]}}
  Scale λ: {seeds: [0], grid: {gmerge.method.scale: [0.0, 0.11]}}
  Both losses: {seeds: [0]}
  No TWD loss: {seeds: [0]}
  No embedding loss: {seeds: [0]}
