# lightning-merge study --config align-five
# The default merge and align, beside the published data-free merges, on the five MiniLM experts of report-laptop.
title: Merging and aligning five MiniLM experts
out: out/align-five
base: sentence-transformers/all-MiniLM-L6-v2
# Every head starts from the same weights, which is the hard case for a merge.
finetune: {head_seed: 0, lr: 1.0e-4, max_length: 128, max_train_examples: 14000, trainer: {max_epochs: 1}}
experts: {cola: {trainer: {max_epochs: 5}}, sst2: {}, mnli: {}, qqp: {}, stsb: {}}
evaluate: {max_examples: 1000}
# Each published method treats the tensors that are not linear weights as its authors do. WUDI and its variants leave them at
# the base. ace, tsv and iso_c merge embeddings as matrices, and average norms and biases.
rows:
  wudi: {merge: {method: wudi, others: base}}
  ace: {merge: {method: ace}}
  swudi: {merge: {method: swudi, others: base}}
  tsv: {merge: {method: tsv}}
  iso_c: {merge: {method: iso_c}}
  wudi_direct: {merge: {method: wudi_direct}}
  two_sided: {merge: {method: two_sided}}
  wudi, own poolers: {merge: {method: wudi, others: base, own_poolers: true}}
  two_sided, own poolers: {merge: &best {method: two_sided, own_poolers: true}}
  RegMean with no data: {merge: {method: {name: regmean, probes: true}, own_poolers: true}}
  RegMean on texts: {merge: {method: regmean, own_poolers: true}}
  Fisher on texts: {merge: {method: fisher, own_poolers: true}}
  Aligned with no data, one pooler: {merge: {method: two_sided}, align: {}}
  Aligned with no data: {merge: *best, align: {}}
  Aligned with no data, own biases: {merge: *best, align: {own_biases: true}}
  Aligned on texts: {merge: *best, align: {texts: true}}
  Control with no data: {merge: &unmerged {method: pretrained, own_poolers: true}, align: {}}
  Control on texts: {merge: *unmerged, align: {texts: true}}
