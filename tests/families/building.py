"""Any family in transformers' auto mappings, shrunk until it builds in a moment."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first mapping that has a family gives its class.
KINDS = {
    "multimodal": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "encoder-decoder": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "speech": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "encoder": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "decoder": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "vision": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "other": "MODEL_MAPPING_NAMES",
}
FAMILIES = {}
for _kind, _mapping in KINDS.items():
    for _family, _classes in getattr(modeling_auto, _mapping).items():
        FAMILIES.setdefault(_family, (_kind, _classes if isinstance(_classes, str) else _classes[0]))

MOST_PARAMETERS, MOST_TENSORS = 3_000_000, 700
VOCABULARY = 64
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim embedding_dim word_embed_proj_dim pooler_hidden_size "
    "projection_dim out_hidden_size output_hidden_size true_hidden_size intra_bottleneck_size lru_width",
    24: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner d_inner dff ffn_hidden_size mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp moe_ffn_hidden_size "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size feed_forward_size",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank kv_channels attention_head_dim global_head_dim swa_head_dim "
    "linear_key_head_dim linear_value_head_dim qk_head_dim index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads index_n_heads",
    1: "first_k_dense_replace n_group topk_group",
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input max_position_embeddings "
    "n_positions entity_vocab_size",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def _shrunk(settings):
    layers = next((settings[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if settings.get(key)), None)
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            value = _shrunk(value)
        elif type(value) is int and key in _SMALL and not (key == "num_layers" and "depths" in settings):
            value = min(value, _SMALL[key])
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            value = VOCABULARY - 1 - len(key) % 16
        elif key in ("depths", "hidden_sizes") and isinstance(value, list) and all(type(each) is int for each in value):
            value = [1 if key == "depths" else 32] * len(value)
        elif key == "conv_dim":
            value = [16] * len(value)
        elif key == "num_heads" and isinstance(value, list):
            value = [2] * len(value)
        elif isinstance(value, list) and len(value) == layers != 2:
            value = [value[0], next((each for each in value if each != value[0]), value[0])]  # one layer of each type
        if key not in ("out_features", "out_indices", "stage_names"):
            small[key] = value
    return small


def tiny_config(family):
    default = transformers.AutoConfig.for_model(family)
    return type(default).from_dict(_shrunk(default.to_dict()))


def build(family, tied=None):
    """Raises whatever transformers does if the shrunk config is no model."""
    config = tiny_config(family)
    if tied is not None:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    cls = getattr(transformers, FAMILIES[family][1])
    with torch.device("meta"):
        state = cls(copy.deepcopy(config)).state_dict()
    if sum(each.numel() for each in state.values()) > MOST_PARAMETERS or not 0 < len(state) <= MOST_TENSORS:
        raise ValueError("it stays too large")
    torch.manual_seed(0)
    return cls(config).float().eval()


def outputs(model):
    """The first output for a made-up input, or None if the model needs one that is not made here."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    ids = torch.randint(4, 20, (2, 8), generator=generator)
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", 64)
    pixels = (
        {"pixel_values": torch.randn(1, 3, side, side, generator=generator)}
        if type(side) is int and side <= 256
        else {}
    )
    audio = {"input_values": torch.randn(1, 4000, generator=generator)}
    text = {"input_ids": ids, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {})}
    for inputs in (text, pixels, text | pixels, audio):
        try:
            torch.manual_seed(0)
            with torch.no_grad():
                found = model(**inputs)[0]
        except Exception:
            continue
        if isinstance(found, torch.Tensor) and found.isfinite().all():
            return found
    return None
