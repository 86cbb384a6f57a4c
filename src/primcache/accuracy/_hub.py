"""A Hugging Face model by name, with generated inputs of the kind that it takes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

_BATCH = 2
_TOKENS = 32
_IMAGE_SIDE = 224
_AUDIO_SAMPLES = 16_000
_PREDICTS_TOKENS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_PREDICTS_CLASS = ("ForImageClassification", "ForSequenceClassification")


def load(name: str, *, training: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model in float32, with the head that it was saved with. Runs no code from the hub."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = (getattr(transformers, each, None) for each in config.architectures or ())
    loader: Any = next(filter(None, saved_as), transformers.AutoModel)
    model = loader.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    return model, inputs_for(model, training=training)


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
    if config.is_encoder_decoder and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, dims=1)
    head = type(model).__name__
    if training and head.endswith(_PREDICTS_TOKENS) and "input_ids" in inputs:
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    elif training and head.endswith(_PREDICTS_CLASS) and _has_one_label_each(config):
        inputs["labels"] = torch.randint(config.num_labels, (_BATCH,), generator=generator)
    return {name: value for name, value in inputs.items() if name in accepted}


def _has_one_label_each(config: Any) -> bool:
    return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")


def _text(config: Any, generator: torch.Generator) -> dict[str, Tensor]:
    # RoBERTa and its kin spend two positions on padding.
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = min(_TOKENS, positions - 2) if positions > 2 else _TOKENS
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
