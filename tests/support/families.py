"""Tiny random models of today's transformer families, and batches for them."""

import torch
import transformers
from torch import nn

VOCABULARY, LAYERS = 99, 2
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    # At the default of 0.02, attention is uniform and the activations are linear.
    "initializer_range": 0.2,
}
_DECODER = {**_TOKENS, **_SIZES, "num_key_value_heads": 2, "max_position_embeddings": 64}


def build(class_name, attention=None, **options):
    """The same weights each time. As initialised, a norm that ignored its weight would pass."""
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options, attn_implementation=attention)).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, parameter.mean().item(), 0.05 if "bias" in name else 0.2)
    return model


def llama(**options):
    return build("LlamaForCausalLM", **_DECODER | options)


def qwen2(**options):
    """Its projections have biases."""
    return build("Qwen2ForCausalLM", **_DECODER | options)


def qwen3(**options):
    """It normalises each head of the query and the key."""
    return build("Qwen3ForCausalLM", **_DECODER | {"head_dim": 16} | options)


def gemma(**options):
    own = {"head_dim": 16, "num_key_value_heads": 1, "tie_word_embeddings": False}
    return build("GemmaForCausalLM", **_DECODER | own | options)


def mistral(**options):
    return build("MistralForCausalLM", **_DECODER | {"sliding_window": 5} | options)


def phi(**options):
    return build("PhiForCausalLM", **_DECODER | {"partial_rotary_factor": 0.5} | options)


def t5(**options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": LAYERS, "num_heads": 4}
    own = {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 1}
    model = build("T5ForConditionalGeneration", **_TOKENS | sizes | own | options)
    with torch.no_grad():
        model.shared.weight *= 0.05  # the head is tied to it, and would only repeat the last token
    return model


def whisper(**options):
    each = {"layers": LAYERS, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{name}": each[name] for side in ("encoder", "decoder") for name in each}
    own = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.2}
    tokens = {"decoder_start_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None}
    return build("WhisperForConditionalGeneration", **_TOKENS | sizes | own | tokens | options)


def vit(**options):
    return build("ViTModel", **_SIZES | {"image_size": 16, "patch_size": 4} | options)


def bert(**options):
    return build("BertModel", **_SIZES | {"vocab_size": VOCABULARY} | options)


DECODERS = (llama, qwen2, qwen3, gemma, mistral, phi)
GENERATORS = (*DECODERS, t5, whisper)
ENCODERS = (vit, bert)


def padded(lengths, side="right"):
    """Token ids and their ``attention_mask``."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def batch_for(model, lengths=(9, 4, 7)):
    """For `generate`, or for an encoder's call. A decoder's batch is padded on the left."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 40)}
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(len(lengths), 3, 16, 16)}
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return padded(lengths, "left" if is_decoder else "right")
