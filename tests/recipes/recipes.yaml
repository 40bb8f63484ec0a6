# Recipes of the shapes that mergekit's examples and published model cards have, for the four-layer models of models.py.
# mergekit.json holds a sketch of what mergekit makes of each.
linear:
  models:
    - {model: a, parameters: {weight: 1.0}}
    - {model: b, parameters: {weight: 0.3}}
    - {model: c, parameters: {weight: [0.5, -0.2]}}
  merge_method: linear
linear_unnormalized:
  models: [{model: a, parameters: {weight: 0.7}}, {model: b, parameters: {weight: 0.4}}]
  parameters: {normalize: false}
  merge_method: linear
gradient_slerp:
  slices:
    - sources: [{model: a, layer_range: [0, 4]}, {model: b, layer_range: [0, 4]}]
  merge_method: slerp
  base_model: a
  parameters:
    t:
      - {filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}
      - {filter: mlp, value: [1, 0.5, 0.7, 0.3, 0]}
      - value: 0.5
sliced_slerp:
  slices:
    - sources: [{model: a, layer_range: [0, 3]}, {model: b, layer_range: [1, 4]}]
      parameters: {t: [0.2, 0.9]}
    - sources: [{model: b, layer_range: [2, 3]}, {model: a, layer_range: [3, 4]}]
  merge_method: slerp
  base_model: a
  parameters: {t: [0.1, 0.6]}
nuslerp:
  models: [{model: a, parameters: {weight: [1, 3]}}, {model: b, parameters: {weight: 2}}]
  merge_method: nuslerp
nuslerp_of_task_vectors_by_row:
  models: [{model: a, parameters: {weight: 0.3}}, {model: b, parameters: {weight: 0.7}}]
  base_model: base
  merge_method: nuslerp
  parameters: {nuslerp_flatten: false, nuslerp_row_wise: [{filter: mlp, value: true}]}
multislerp:
  models: [{model: a, parameters: {weight: 1}}, {model: b, parameters: {weight: 2}}, {model: c, parameters: {weight: 0.5}}]
  merge_method: multislerp
multislerp_of_task_vectors:
  models: [{model: a}, {model: b}, {model: c}]
  base_model: base
  merge_method: multislerp
  parameters: {weight: 0.4, normalize_weights: false}
task_arithmetic:
  models: [{model: base}, {model: a, parameters: {weight: [0, 0.8]}}, {model: b, parameters: {weight: [0, -0.3]}}]
  base_model: base
  merge_method: task_arithmetic
  parameters: {lambda: 0.9, normalize: [{filter: o_proj, value: true}]}
ties:
  models:
    - {model: a, parameters: {density: [1, 0.7, 0.1], weight: 1.0}}
    - {model: b, parameters: {density: 0.5, weight: [0, 0.3, 0.7, 1]}}
    - {model: c, parameters: {density: 0.33, weight: [{filter: mlp, value: 0.5}, {value: 0}]}}
  merge_method: ties
  base_model: base
  parameters: {normalize: true, int8_mask: true}
ties_rescaled_with_a_negative_weight:
  models: [{model: a, parameters: {weight: 0.8}}, {model: b, parameters: {weight: -0.3}}]
  merge_method: ties
  base_model: base
  parameters: {normalize: false, rescale: true, density: 4e-1, lambda: 1.2}
breadcrumbs:
  models: [{model: a, parameters: {weight: 0.6, gamma: 0.1}}, {model: b, parameters: {weight: 0.5, gamma: 0.3}}]
  merge_method: breadcrumbs
  base_model: base
  parameters: {density: 0.8}
breadcrumbs_ties:
  models: [{model: a}, {model: b}, {model: c}]
  merge_method: breadcrumbs_ties
  base_model: base
  parameters: {weight: 0.4, density: 0.9}
model_stock:
  models: [{model: a}, {model: b}, {model: c}]
  merge_method: model_stock
  base_model: base
model_stock_by_row:
  models: [{model: a}, {model: b}]
  merge_method: model_stock
  base_model: base
  parameters: {filter_wise: true}
sce:
  models: [{model: a}, {model: b}, {model: c}]
  merge_method: sce
  base_model: base
  parameters: {select_topk: [0.3, 1.0]}
sce_of_small_changes:
  models: [{model: slight}, {model: slighter}]
  merge_method: sce
  base_model: base
passthrough:
  slices:
    - sources: [{model: a, layer_range: [0, 3]}]
    - sources: [{model: a, layer_range: [2, 3], parameters: {scale: [{filter: o_proj, value: 0.0}, {filter: layers.2.mlp, value: 0.5}]}}]
    - sources: [{model: b, layer_range: [1, 4]}]
  merge_method: passthrough
lora:
  models: [{model: a+adapter, parameters: {weight: 0.5}}, {model: base+adapter, parameters: {weight: 0.7}}]
  merge_method: task_arithmetic
  base_model: base
union:
  models: [{model: chat, parameters: {weight: 0.6}}, {model: tools, parameters: {weight: 0.3}}]
  merge_method: task_arithmetic
  base_model: base
  tokenizer_source: union
  chat_template: auto
tokens:
  models: [{model: a, parameters: {weight: 0.6}}, {model: chat, parameters: {weight: 0.3}}, {model: tools, parameters: {weight: 0.3}}]
  merge_method: linear
  tokenizer:
    source: tools
    pad_to_multiple_of: 16
    tokens:
      <end>: {source: chat, force: true}
      <new>: {source: {kind: model_token, model: a, token: cat}}
      <call>: {source: {kind: zero}}
base_tokenizer:
  models: [{model: chat}, {model: b}]
  merge_method: slerp
  base_model: b
  parameters: {t: 0.4}
  tokenizer: {source: base}
  chat_template: chatml
# These are random, and are compared by their statistics.
dare_linear: &random
  models: [{model: a, parameters: {weight: 0.6, density: 0.3}}, {model: b, parameters: {weight: 0.5, density: 0.6}}]
  base_model: base
  merge_method: dare_linear
dare_ties: {<<: *random, merge_method: dare_ties}
della: {<<: *random, merge_method: della, parameters: {epsilon: 0.25, lambda: 1.1}}
della_linear: {<<: *random, merge_method: della_linear}
