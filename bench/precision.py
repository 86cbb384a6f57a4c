"""What do int8 and bfloat16 cost in accuracy, and how much memory do frozen layers hold?"""

import copy
from collections.abc import Iterator

import torch
import transformers
from torch import nn

import primcache
from bench import text
from bench.harness import machine, print_table

ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
DECODERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
PRECISIONS = ("bfloat16", "int8")


def _lowered(model: nn.Module) -> Iterator[nn.Module]:
    for precision in PRECISIONS:
        yield primcache.optimize(copy.deepcopy(model), precision=precision)


def _cosines(name: str) -> list[str]:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    texts = text.tokens(name, 32 * 64).view(32, 64)
    plain = model(texts).last_hidden_state.mean(1)
    lowered = (each(texts).last_hidden_state.mean(1) for each in _lowered(model))
    return [f"{torch.cosine_similarity(each, plain).mean():.5f}" for each in lowered]


def _perplexities(name: str) -> list[str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = text.tokens(name, 16 * 256).view(16, 1, 256)

    def loss(each: nn.Module) -> torch.Tensor:
        return torch.stack([each(tokens, labels=tokens).loss for tokens in texts]).mean()

    plain = loss(model)
    return [f"{(loss(each) - plain).exp():.4f}" for each in _lowered(model)]


def _frozen_bytes() -> Iterator[tuple[str, float]]:
    for precision in (None, *PRECISIONS):
        model = transformers.AutoModel.from_pretrained(ENCODERS[1], dtype=torch.float32)
        plain = sum(each.weight.nbytes for each in model.modules() if isinstance(each, nn.Linear))
        layers = primcache.explain(
            primcache.optimize(model, precision=precision, freeze=True)
        ).layers
        yield precision or "float32", sum(layer.nbytes for layer in layers) / plain


@torch.no_grad()
def main() -> None:
    print(machine())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["model", *PRECISIONS]
    print_table("Cosine to float32", header, ([name, *_cosines(name)] for name in ENCODERS))
    print_table(
        "Perplexity over float32's", header, ([name, *_perplexities(name)] for name in DECODERS)
    )
    print_table(
        "Frozen layers of bert-base", ["precision", "bytes over float32's"], _frozen_bytes()
    )


if __name__ == "__main__":
    main()
