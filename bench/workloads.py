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
    model: nn.Module
    requests: list[Any]
    serve: Callable[[Run, Any], Tensor]
    """Answers one request, with whatever runs the model."""
    example: tuple[Any, ...]
    dynamic_dims: Any
    """For each of `example`'s tensors, the dimensions that an export must leave open."""
    gives_logits: bool = False


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(_MINILM, add_pooling_layer=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (self.model(input_ids=tokens, attention_mask=mask).last_hidden_state,)


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        name = "microsoft/resnet-50"
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.model(image).logits,)


class _Decoder(nn.Module):
    """One step, with the key-value cache as plain tensors so that every peer can take it."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(_DISTILGPT2)

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for index, layer in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*layer, index)
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _embed(run: Run, batch: tuple[Tensor, Tensor]) -> Tensor:
    kept = batch[1].unsqueeze(-1)
    return (run(*batch)[0].float() * kept).sum(1) / kept.sum(1)


def _texts(count: int) -> list[Tensor]:
    tokens, generator = text.tokens(_MINILM), random.Random(0)
    lengths = generator.choices(range(10, 129), k=count)
    return [tokens[(start := generator.randrange(len(tokens) - n)) : start + n] for n in lengths]


def minilm() -> Workload:
    texts = [(each[None].clone(), torch.ones(1, len(each)).long()) for each in _texts(60)]
    return Workload(_Encoder(), texts, _embed, texts[0], ([1], [1]))


def minilm_in_batches() -> Workload:
    texts = _texts(32)
    padded = (nn.utils.rnn.pad_sequence(texts[at : at + 16], True) for at in (0, 16))
    batches = [(tokens, tokens.ne(0).long()) for tokens in padded]
    return Workload(_Encoder(), batches, _embed, batches[0], ([0, 1], [0, 1]))


def resnet50() -> Workload:
    sizes = ((224, 256), (192, 224), (256, 320), (288, 224), (208, 272), (320, 288))
    images = [torch.randn(1, 3, *size) for size in sizes]
    return Workload(_Classifier(), images, lambda run, x: run(x)[0], (images[0],), ([2, 3],), True)


def distilgpt2() -> Workload:
    model = _Decoder().eval()
    prompts, words = [], text.tokens(_DISTILGPT2)[None]
    with torch.no_grad():
        for start, length in ((0, 9), (400, 33)):
            tokens = words[:, start : start + length + NEW_TOKENS]
            layers = model.model(tokens[:, :length]).past_key_values.layers
            past = [tensor.clone() for layer in layers for tensor in (layer.keys, layer.values)]
            prompts.append(([each.clone() for each in tokens[:, length:].split(1, 1)], past))

    def decode(run: Run, prompt: tuple[Sequence[Tensor], Sequence[Tensor]]) -> Tensor:
        """Every engine is fed the same tokens, so that its logits can be compared."""
        (tokens, past), steps = prompt, []
        for token in tokens:
            logits, *past = run(token, *past)
            steps.append(logits[0])
        return torch.cat(steps)

    tokens, past = prompts[0]
    dims = [], tuple([2] for _ in past)
    return Workload(model, prompts, decode, (tokens[0], *past), dims, gives_logits=True)


WORKLOADS = {
    "MiniLM": minilm,
    "MiniLM, padded": minilm_in_batches,
    "ResNet-50": resnet50,
    "distilgpt2": distilgpt2,
}
PADDED = ("MiniLM, padded",)
