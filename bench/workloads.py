"""The models and requests of the model benchmark. Each is a module from tensors to tensors."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Run = Callable[..., Sequence[Tensor]]

NEW_TOKENS = 24


@dataclass
class Workload:
    model: nn.Module
    requests: list[Any]
    serve: Callable[[Run, Any], Tensor]
    """Answers one request, with whatever runs the model."""
    example: tuple[Any, ...]
    dynamic_dims: Any
    """For each of `example`'s tensors, the dimensions that an export must leave open."""


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)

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
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for index, layer in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*layer, index)
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def minilm() -> Workload:
    lengths = random.Random(0).choices(range(10, 129), k=60)
    texts = [(torch.randint(1000, 20000, (1, n)), torch.ones(1, n).long()) for n in lengths]
    return Workload(_Encoder(), texts, lambda run, text: run(*text)[0], texts[0], ([1], [1]))


def resnet50() -> Workload:
    sizes = ((224, 256), (192, 224), (256, 320), (288, 224), (208, 272), (320, 288))
    images = [torch.randn(1, 3, *size) for size in sizes]
    return Workload(_Classifier(), images, lambda run, x: run(x)[0], (images[0],), ([2, 3],))


def distilgpt2() -> Workload:
    model = _Decoder().eval()
    prompts = []
    with torch.no_grad():
        for length in (9, 33):
            tokens = torch.randint(20000, (1, length))
            layers = model.model(tokens[:, :-1]).past_key_values.layers
            past = [tensor.clone() for layer in layers for tensor in (layer.keys, layer.values)]
            prompts.append((tokens[:, -1:].clone(), *past))

    def decode(run: Run, prompt: Sequence[Tensor]) -> Tensor:
        token, *past = prompt
        for _ in range(NEW_TOKENS):
            logits, *past = run(token, *past)
            token = logits.argmax(-1)
        return logits

    return Workload(model, prompts, decode, prompts[0], ([], tuple([2] for _ in prompts[0][1:])))


WORKLOADS = {"MiniLM": minilm, "ResNet-50": resnet50, "distilgpt2": distilgpt2}
