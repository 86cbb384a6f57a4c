"""Compiles one block of a Llama-style decoder, which then serves all. Needs the ``hf`` extra."""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Cache, LlamaConfig, LlamaForCausalLM

import primcache


class OneLayer:
    """A cache that ignores the block's index, for each value of which Dynamo would trace anew."""

    def __init__(self, layer):
        self.layer = layer

    def update(self, keys, values, *_, **__):
        return self.layer.update(keys, values)


def give_own_cache(index, block, positional, named):
    caches = {name: value for name, value in named.items() if isinstance(value, Cache)}
    return positional, named | {name: OneLayer(it.layers[index]) for name, it in caches.items()}


def compile_blocks(model):
    for index, block in enumerate(model.model.layers):
        block.forward = torch.compile(block.forward, backend="primcache", dynamic=True)
        block.register_forward_pre_hook(partial(give_own_cache, index), with_kwargs=True)
    primcache.optimize(model.lm_head)
    return model


if __name__ == "__main__":
    if "--small" in sys.argv:  # random weights, and no download
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=10, **sizes)).eval()
    else:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt, options = torch.tensor([[504, 3575, 282, 4649, 314]]), {"max_new_tokens": 8}
    expected = model.generate(prompt, **options)
    assert torch.equal(compile_blocks(model).generate(prompt, **options), expected)
    print(primcache.explain(model))
