# lightning-merge study --config gin-from-scratch
# First: lightning-merge pretrain --conv gin --tasks tox21 toxcast sider clintox bbbp bace hiv muv --trainer.max_epochs 1 --out out/gin-base
# G-Merging on the poster's eight sets, for a GIN that is pre-trained here, and briefly.
title: G-Merging on eight GIN experts
out: out/gin-from-scratch
base: out/gin-base
finetune: {trainer: {max_epochs: 12}}
experts:
  sider: {}
  clintox: {}
  bbbp: {}
  bace: {}
  tox21: {trainer: {max_epochs: 5}}
  toxcast: {trainer: {max_epochs: 4}}
  hiv: {trainer: {max_epochs: 1}}
  muv: {trainer: {max_epochs: 1}}
rows:
  Weight average: {merge: {method: average}}
  G-Merging-s, refitted: {gmerge: {}, evaluate: {router: {enabled: false}}}
  G-Merging, refitted: {gmerge: {}}
