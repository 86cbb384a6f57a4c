"""The models and requests of the model benchmark. Each is a module from tensors to tensors."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bench import text

Run = Callable[..., Sequence[Tensor]]

NEW_TOKENS = 24
_MINILM, _DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


@dataclass
class Workload:
    """It pickles, and holds no model: a peer that runs an export never loads one."""

    build: Callable[[], nn.Module]
    requests: list[Any]
    serve: Callable[[Run, Any], Tensor]
    """Answers one request, with whatever runs the model."""
    example: tuple[Any, ...]
    dynamic_dims: Any
    """For each of `example`'s tensors, the dimensions that an export must leave open."""
    unseen: list[list[Any]]
    """Passes of requests, each with shapes that no earlier request has."""
    gives_logits: bool = False
    is_traced: bool = False
    """Its export comes from TorchScript's tracer, which unlike torch.export takes any length."""
    name: str = ""

    def load(self) -> nn.Module:
        """Random weights are the same in every process."""
        torch.manual_seed(0)
        return self.build().eval()


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    """On the meta device, it reads only the configuration."""
    if torch.get_default_device().type == "meta":
        config = transformers.AutoConfig.from_pretrained(name)
        return kind.from_config(config, dtype=torch.float32, **options)
    return kind.from_pretrained(name, dtype=torch.float32, **options)


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = pretrained(transformers.AutoModel, _MINILM, add_pooling_layer=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (self.model(input_ids=tokens, attention_mask=mask).last_hidden_state,)


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50")

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.model(image).logits,)


class _Decoder(nn.Module):
    """One step, with the key-value cache as plain tensors so that every peer can take it."""

    def __init__(self) -> None:
        super().__init__()
        self.model = pretrained(transformers.AutoModelForCausalLM, _DISTILGPT2)

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for index, layer in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*layer, index)
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _embed(run: Run, batch: tuple[Tensor, Tensor]) -> Tensor:
    kept = batch[1].unsqueeze(-1)
    return (run(*batch)[0].float() * kept).sum(1) / kept.sum(1)


def _texts(lengths: Sequence[int]) -> list[Tensor]:
    tokens, generator = text.tokens(_MINILM), random.Random(0)
    return [tokens[(start := generator.randrange(len(tokens) - n)) : start + n] for n in lengths]


def _in_passes(requests: list[Any], length: int = 8) -> list[list[Any]]:
    return [requests[at : at + length] for at in range(0, len(requests), length)]


def minilm() -> Workload:
    generator, every_length = random.Random(0), range(10, 129)
    seen = generator.choices(every_length, k=24)
    others = sorted(set(every_length) - set(seen))
    generator.shuffle(others)
    texts, unseen = (
        [(each[None].clone(), torch.ones(1, len(each)).long()) for each in _texts(lengths)]
        for lengths in (seen, others[:40])
    )
    return Workload(_Encoder, texts, _embed, texts[0], ([1], [1]), _in_passes(unseen))


def minilm_in_batches() -> Workload:
    """Lengths are skewed as paragraphs' are, so that a little over half of a batch is padding."""
    generator = random.Random(4)
    texts = _texts([min(round(generator.lognormvariate(3.8, 0.5)), 128) for _ in range(32)])
    padded = (nn.utils.rnn.pad_sequence(batch, True) for batch in _in_passes(texts, 16))
    batches = [(tokens, tokens.ne(0).long()) for tokens in padded]
    return Workload(_Encoder, batches, _embed, batches[0], ([0, 1], [0, 1]), [])


def _classify(run: Run, image: Tensor) -> Tensor:
    return run(image)[0]


def resnet50() -> Workload:
    sizes = ((224, 256), (192, 224), (256, 320), (288, 224), (208, 272), (320, 288))
    sides = random.Random(0).sample([side for side in range(192, 320) if side % 16], 24)
    images, unseen = (
        [torch.randn(1, 3, *size) for size in each] for each in (sizes, _in_passes(sides, 2))
    )
    passes = _in_passes(unseen, 4)
    return Workload(_Classifier, images, _classify, (images[0],), ([2, 3],), passes, True)


def _decode(run: Run, prompt: tuple[Sequence[Tensor], Sequence[Tensor]]) -> Tensor:
    """Every engine is fed the same tokens, so that its logits can be compared."""
    (tokens, past), steps = prompt, []
    for token in tokens:
        logits, *past = run(token, *past)
        steps.append(logits[0])
    return torch.cat(steps)


@torch.no_grad()
def distilgpt2() -> Workload:
    model, prompts, words = _Decoder().eval(), [], text.tokens(_DISTILGPT2)[None]
    for index in range(5):
        start, length = 400 * index, 9 + NEW_TOKENS * index
        tokens = words[:, start : start + length + NEW_TOKENS]
        layers = model.model(tokens[:, :length]).past_key_values.layers
        past = [tensor.clone() for layer in layers for tensor in (layer.keys, layer.values)]
        prompts.append(([each.clone() for each in tokens[:, length:].split(1, 1)], past))
    tokens, past = prompts[0]
    example, dims = (tokens[0], *past), ([], tuple([2] for _ in past))
    return Workload(_Decoder, prompts[:2], _decode, example, dims, _in_passes(prompts[2:], 1), True)


TUNED = {
    "MiniLM": minilm,
    "MiniLM, padded": minilm_in_batches,
    "ResNet-50": resnet50,
    "distilgpt2": distilgpt2,
}
"""Pretrained models, on which our kernels were tuned."""
