# lightning-merge study --config align-five
# The default merge and align, beside the published data-free merges, on the five MiniLM experts of report-laptop.
title: Merging and aligning five MiniLM experts
out: out/align-five
base: sentence-transformers/all-MiniLM-L6-v2
finetune: {lr: 1.0e-4, max_length: 128, max_train_examples: 14000, trainer: {max_epochs: 1}}
experts: {cola: {trainer: {max_epochs: 5}}, sst2: {}, mnli: {}, qqp: {}, stsb: {}}
evaluate: {max_examples: 1000}
rows:
  wudi: {merge: {method: wudi}}
  ace: {merge: {method: ace}}
  swudi: {merge: {method: swudi}}
  tsv: {merge: {method: tsv}}
  iso_c: {merge: {method: iso_c}}
  wudi_direct: {merge: {method: wudi_direct}}
  two_sided: {merge: {method: two_sided}}
  two_sided + align, no data: {align: {}}
  two_sided + align, 512 texts: {align: {texts: true}}
  base + align, no data: {merge: {method: pretrained}, align: {}}
  base + align, 512 texts: {merge: {method: pretrained}, align: {texts: true}}
