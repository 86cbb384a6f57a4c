"""A small model of any of transformers' text model types, with every parameter random."""

import copy
import functools

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto as auto

VOCABULARY = 128

_HEADS = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    {kind: name for kind, name in auto.MODEL_MAPPING_NAMES.items() if kind.endswith("_text")},
)
CLASSES = {kind: name for head in reversed(_HEADS) for kind, name in head.items()}
"""For each text model type, the name of its class with the first of these heads that it has."""

_NAMES = {
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size
        vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len""",
    64: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner n_inner dff
        ffn_hidden_size hidden_dim intermediate_size_mlp dense_intermediate_size feed_forward_size
        shared_intermediate_size dim_ff""",
    32: """hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size lru_width
        moe_shared_expert_intermediate_size pooler_hidden_size entity_emb_size attention_hidden_size
        input_embedding_size output_embedding_size""",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim",
    8: """head_dim d_kv d_head dim_head v_head_dim kv_channels global_head_dim attention_head_size
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size""",
    5: "sliding_window",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads rotary_dim
        qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads index_topk""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts num_hidden_layers
        n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers""",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _NAMES.items() for name in names.split()}
_LAYER_COUNTS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1}


def _rotating(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


_OWN = {
    **dict.fromkeys(("glm4v_text", "glm_image_text", "glm_ocr_text"), _rotating(2, 1, 1)),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "cosmos3_edge_text"), _rotating(2, 1, 1)),
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bailing_hybrid": {"num_experts": 16},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY},
    "esmc": {"num_key_value_heads": 4},
    "glm4v_moe_text": _rotating(1, 1, 0),
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "hunyuan_vl_text": _rotating(1, 1, 1, 1) | {"head_dim": 8},
    "hy_v4_vl_text": _rotating(1, 1, 0),
    "jamba": _HYBRID,
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "visual_embed": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "nemotron": {"num_key_value_heads": 2},
    "neomme": {"head_dim": 16},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
    },
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs beyond the usual sizes."""

_LARGEST = 20_000_000


def _small_settings(config):
    """Small values for those of a configuration's settings that are large."""
    given = config.to_dict()
    depth = next((given[name] for name in _LAYER_COUNTS if type(given.get(name)) is int), None)
    settings = {}
    for name, value in given.items():
        if name in config.sub_configs and value:
            settings[name] = value | _small_settings(getattr(config, name))
        elif name in _SMALL and type(value) is int:
            settings[name] = _SMALL[name]
        elif name == "per_layer_config" and value:
            settings[name] = {}
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            settings[name] = value if value < 4 else 0 if name == "pad_token_id" else 3
        elif name.endswith("token_id") and type(value) is list:
            settings[name] = 2
        elif type(value) is list and len(value) == depth and depth > 2:
            # One layer of each of two kinds, where there are two.
            settings[name] = [value[0], next((it for it in value if it != value[0]), value[0])]
    if "kv_lora_rank" in given:  # latent attention has no shared heads, and rotates a part of each
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in settings else {})
    for name in ("pad_token_id", "decoder_start_token_id"):
        if name in given and given[name] is None:
            settings[name] = 0
    return settings


@functools.cache
def _usual_settings(kind):
    return _small_settings(getattr(transformers, CLASSES[kind]).config_class()) | _OWN.get(kind, {})


def build(kind, attention=None, *, head=None, **settings):
    """A model in eval mode, with the same weights each time. `head` names another class."""
    cls = getattr(transformers, head or CLASSES[kind])
    settings = copy.deepcopy(_usual_settings(kind) | settings)
    config = cls.config_class(**settings, attn_implementation=attention)
    with torch.device("meta"):
        size = sum(each.numel() for each in cls(copy.deepcopy(config)).parameters())
    assert size < _LARGEST, f"{kind} still has {size:,} parameters"
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return _randomised(cls(config)).eval()


@torch.no_grad()
def _randomised(model):
    """As initialised, attention is uniform, biases are zero and norms do nothing."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for parameter in filter(torch.is_floating_point, model.parameters()):
        if parameter.dim() < 2:
            parameter += torch.empty_like(parameter).uniform_(-0.2, 0.2)
        else:
            parameter.normal_(0, 0.3 if parameter in tables else 0.12)
    return model


def batch_for(model, lengths=(9, 4, 7), side="right"):
    """Token ids with their ``attention_mask``, and a decoder's ids if the model has an encoder."""
    generator = torch.Generator().manual_seed(1)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(4, VOCABULARY, mask.shape, generator=generator)
    padding = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    batch = {"input_ids": tokens.where(mask == 1, padding), "attention_mask": mask}
    if model.config.is_encoder_decoder:
        shape = len(lengths), 5
        batch["decoder_input_ids"] = torch.randint(4, VOCABULARY, shape, generator=generator)
    return batch
