"""Softmax on fixed, in-place and ever-changing shapes beside eager, and the reason for each miss.

``--small`` skips the download of MiniLM, and takes a model of its form with random weights.
"""

import statistics
import sys
import time
from collections import Counter

import torch
import transformers

import primcache

HEADS = 12
SENTENCE = "A cache is only as good as the reasons that it gives for its misses. "


def random_scores(lengths):
    buffer = torch.randn(HEADS * max(lengths) ** 2)
    return [buffer[: HEADS * length**2].view(1, HEADS, length, length) for length in lengths]


@torch.no_grad()
def scores_of_minilm():
    """The products of queries and keys in each layer, for texts of 40 lengths."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    if "--small" in sys.argv:
        form = transformers.BertConfig(hidden_size=48, num_hidden_layers=2, intermediate_size=64)
        model, tokens = transformers.BertModel(form).eval(), torch.randint(9999, (1, 200))
    else:
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained(name)
        tokenize = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenize(SENTENCE * 14, return_tensors="pt").input_ids
    scores = []
    for length in range(40, 200, 4):
        inputs = model(tokens[:, :length], output_hidden_states=True).hidden_states
        for layer, hidden in zip(model.encoder.layer, inputs, strict=False):
            query, key = (
                project(hidden).view(1, length, HEADS, -1).transpose(1, 2)
                for project in (layer.attention.self.query, layer.attention.self.key)
            )
            scores.append(query @ key.mT)
    return scores, query.shape[-1] ** -0.5


def outcomes(function, eager, inputs, route):
    """The events of a pass from an empty cache, in which each result is checked."""
    primcache.clear()
    with primcache.override(route=route), primcache.record() as recording:
        for scores in inputs:
            torch.testing.assert_close(function(scores.clone()), eager(scores))
    return recording.events


def milliseconds(function, inputs):
    """Of a pass from an empty cache, on copies that are still in the processor's caches."""
    primcache.clear()
    total, memory = 0.0, torch.empty(max(map(torch.numel, inputs)))
    for scores in inputs:
        copy, start = memory[: scores.numel()].view_as(scores).copy_(scores), time.perf_counter()
        function(copy)
        total += time.perf_counter() - start
    return total * 1e3


def show(title, function, inputs, eager=lambda scores: torch.softmax(scores, -1)):
    ours, onednns = (outcomes(function, eager, inputs, route) for route in ("fastest", "onednn"))
    rounds = [[milliseconds(each, inputs) for each in (function, eager)] for _ in range(5)]
    our_time, eager_time = map(statistics.median, zip(*rounds, strict=True))

    print(f"\n{title}: {len(inputs)} calls on {ours[0].impl}, all equal to eager")
    print(
        f"  {our_time:.1f} ms, eager {eager_time:.1f} ms: {eager_time / our_time:.2f} times as fast"
    )
    counts = [Counter((event.outcome, event.reason) for event in each) for each in (ours, onednns)]
    latest = {(event.outcome, event.reason): event.detail for event in ours}
    for (outcome, reason), count in counts[0].items():
        why = f":{reason}  ({latest[outcome, reason]})" if reason else ""
        print(f"  {count:4} x {outcome}{why}")
    verdict = "the same outcomes" if counts[0] == counts[1] else f"OTHER outcomes, {counts[1]}"
    print(f'  route="onednn" runs {onednns[0].impl}, with {verdict}')


show("Fixed shape", primcache.softmax, random_scores([256] * 100))
show("In place", primcache.softmax_, random_scores([256] * 100))
show("Ever-changing shapes", primcache.softmax, random_scores(range(150, 250)))
attention_scores, scale = scores_of_minilm()
show(
    "MiniLM's attention scores, scaled",
    lambda scores: primcache.softmax(scores, scale=scale),
    attention_scores,
    eager=lambda scores: torch.softmax(scores * scale, -1),
)
