# lightning-merge study --config poster-gin-paper
# The G-Merging poster's comparison for GIN. For a GPU.
extends: poster-gcn-paper
out: out/poster-gin-paper
title: G-Merging and its baselines on eight GIN experts
base: gin_supervised_contextpred
rows:
  Pretrained: {published: {mean score: 64.9}}
  Multi-task learning: {published: {mean score: 71.2}}
  Weight average: {published: {mean score: 68.3}}
  Task arithmetic: {merge: {method: {scale: 0.2}}, published: {mean score: 69.0}}
  TIES: {published: {mean score: 65.2}}
  EMR: {published: {mean score: 70.4}}
  AdaMerging: {merge: {method: {scale: 0.2}}, published: {mean score: 65.8}}
  Twin: {merge: {method: {scale: 0.2}}, published: {mean score: 63.3}}
  G-Merging-s: {published: {mean score: 73.1}}
  G-Merging: {published: {mean score: 73.1}}
