"""A Hugging Face model by name, with the user's texts or generated inputs of its kind."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_BATCH = 2
_TOKENS = 32
# Positions in a batch of texts. Logits over a vocabulary take a hundred times an encoder's memory.
_POSITIONS, _POSITIONS_WITH_LOGITS = 4096, 256
_IMAGE_SIDE = 224
_AUDIO_SAMPLES = 16_000
_PREDICTS_TOKENS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_PREDICTS_CLASS = ("ForImageClassification", "ForSequenceClassification")


def load(name: str) -> nn.Module:
    """The model in float32, with the head that it was saved with. Runs no code from the hub."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = (getattr(transformers, each, None) for each in config.architectures or ())
    loader: Any = next(filter(None, saved_as), transformers.AutoModel)
    model: nn.Module = loader.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    return model


def batches_of(
    texts: Sequence[str], name: str, model: Any, *, training: bool
) -> list[dict[str, Tensor]]:
    """The texts as the model's own tokenizer pads and cuts them, the longest first."""
    import transformers

    if model.main_input_name != "input_ids":
        raise ValueError(f"expected a model that takes input_ids, got {model.main_input_name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows no word, and doesn't say so.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"expected a tokenizer beside the model, got none in {name}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    longest = tokenizer.model_max_length
    if longest > (positions := _positions(model.config.get_text_config()) or _POSITIONS) + 2:
        longest = positions
    encoded = (tokenizer(text, truncation=True, max_length=longest) for text in texts)
    rows = sorted(encoded, key=lambda row: -len(row["input_ids"]))
    has_logits = type(model).__name__.endswith(_PREDICTS_TOKENS)
    room = _POSITIONS_WITH_LOGITS if has_logits else _POSITIONS
    generator, batches = torch.Generator().manual_seed(0), []
    while rows:
        count = max(1, room // max(1, len(rows[0]["input_ids"])))
        padded = tokenizer.pad(rows[:count], return_attention_mask=True, return_tensors="pt")
        batches.append(_completed(dict(padded), model, generator, training))
        del rows[:count]
    return batches


def inputs_for(model: Any, *, training: bool) -> dict[str, Tensor]:
    """The same random batch every time; in training with labels, if the head is a common one."""
    generator = torch.Generator().manual_seed(0)
    config, kind = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    if kind == "input_ids":
        inputs = _text(config.get_text_config(), generator)
        if "return_loss" in accepted and "pixel_values" in accepted:  # two towers, as in CLIP
            inputs |= _images(config, generator)
    elif kind == "pixel_values":
        inputs = _images(config, generator)
    elif kind == "input_values":
        inputs = {kind: torch.randn(_BATCH, _AUDIO_SAMPLES, generator=generator)}
    else:
        raise ValueError(
            f"expected a model that takes input_ids, pixel_values or input_values, got {kind}: "
            "give it inputs through a module:factory"
        )
    return _completed(inputs, model, generator, training)


def _completed(
    inputs: dict[str, Tensor], model: Any, generator: torch.Generator, training: bool
) -> dict[str, Tensor]:
    """With a decoder's inputs and labels where they are needed, and nothing that isn't taken."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, dims=1)
    head = type(model).__name__
    if training and head.endswith(_PREDICTS_TOKENS) and "input_ids" in inputs:
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    elif training and head.endswith(_PREDICTS_CLASS) and _has_one_label_each(config):
        inputs["labels"] = torch.randint(
            config.num_labels, (len(inputs[model.main_input_name]),), generator=generator
        )
    return {name: value for name, value in inputs.items() if name in accepted}


def _has_one_label_each(config: Any) -> bool:
    return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")


def _positions(config: Any) -> int | None:
    # RoBERTa and its kin spend two positions on padding.
    positions = getattr(config, "max_position_embeddings", None) or 0
    return positions - 2 if positions > 2 else None


def _text(config: Any, generator: torch.Generator) -> dict[str, Tensor]:
    length = min(_TOKENS, _positions(config) or _TOKENS)
    tokens = torch.randint(config.vocab_size, (_BATCH, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[-1, length - length // 4 :] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def _images(config: Any, generator: torch.Generator) -> dict[str, Tensor]:
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", None) or _IMAGE_SIDE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    shape = (_BATCH, getattr(config, "num_channels", 3), *sides)
    return {"pixel_values": torch.randn(shape, generator=generator)}
