"""Time that oneDNN spends in slow kernels and in moving data between layouts."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod

from primcache.report._analyse.finding import Finding, counted, leading_sites, share
from primcache.report._analyse.shapes import dimensions, weight_elements
from primcache.report._tally import Cache, Key

_REFERENCE = re.compile(r"(?<![a-z])ref(?![a-z])")
# "wei:f32:a:blocked:Acdb16a::f0" or "wei_f32::blocked:ab:f0"; in 0.x, "fwei:oihw", "out:f32_nchw".
_LAYOUT = r"(?:^| )(?:{}[_:]\w+:\w*:\w+:|{})(\w+)"
_WEIGHTS_LAYOUT = re.compile(_LAYOUT.format("wei", "fwei:"))
_SOURCE_LAYOUT = re.compile(_LAYOUT.format("src", "in:[a-z0-9]+_"))
_TARGET_LAYOUT = re.compile(_LAYOUT.format("dst", "out:[a-z0-9]+_"))
_CHANNELS_FIRST = frozenset({"abcd", "abcde", "nchw", "ncdhw"})
_EVERY_CALL_SHARE = 0.75
_LEAST_REPEATS = 3
_NOTABLE_SHARE = 0.05
_PLAIN_OPERAND = re.compile(r"(\w+):\w+:(\w+):(?!packed)")
_LARGE_WEIGHT = 2**16
_FEW_POSITIONS = 128
"""A weight is rearranged once and used at each position, so with more the share is small."""
_HOW_TO_PACK = "primcache.optimize(model) or primcache.pack(weight)"


def reference_kernels(cache: Cache) -> Iterator[Finding]:
    groups: defaultdict[tuple[str, str], list[Key]] = defaultdict(list)
    for key in cache.keys.values():
        if (key.executions or key.builds) and _REFERENCE.search(key.implementation):
            groups[key.primitive, key.implementation].append(key)
    for (primitive, implementation), keys in groups.items():
        worst = max(keys, key=lambda key: key.exec_ms)
        calls = sum(key.executions for key in keys)
        yield Finding(
            "reference-kernel",
            primitive,
            f"{primitive} used the reference kernel {implementation} in "
            f"{counted(calls, 'execution')}, the costliest on {worst.problem} ({worst.operands}).",
            _reference_advice(worst),
            sum(key.exec_ms for key in keys),
            facts={"implementation": implementation, "executions": calls},
        )


def _reference_advice(key: Key) -> str:
    if "forward_training" in key.variant:
        change = (
            "This is a training pass, for which oneDNN has fewer kernels. If no gradient is "
            "needed, run it as inference (in PyTorch, under torch.no_grad())."
        )
    else:
        change = "Use a data type that this device supports, and leave ONEDNN_MAX_CPU_ISA unset."
    return (
        f"A reference kernel is oneDNN's last resort, and often several times slower. {change} "
        "In PyTorch, torch.backends.mkldnn.enabled = False tries torch's own kernel instead. From "
        "oneDNN 3.2 on, ONEDNN_VERBOSE=dispatch prints why faster kernels declined."
    )


def plain_weights(cache: Cache) -> Iterator[Finding]:
    """primcache's convolutions that spend a notable time on rearranging an unpacked weight.

    That is part of a plan's execution, so only oneDNN's own lines have its cost.
    """
    groups: defaultdict[str, list[Key]] = defaultdict(list)
    for key in cache.keys.values():
        if key.primitive.startswith("conv") and _reorders_much_for_little(key):
            groups[key.primitive].append(key)
    for op, keys in groups.items():
        if (calls := sum(key.executions for key in keys)) >= _LEAST_REPEATS:
            yield Finding(
                "plain-weights",
                op,
                f"{counted(calls, 'call')} of {op} rearranged a large plain weight for a small "
                "input. That time is counted as executing.",
                f"Where the weights don't change, pack them once, with {_HOW_TO_PACK}.",
                0.0,
                leading_sites(key.site for key in keys),
                {"calls": calls},
            )


def _reorders_much_for_little(key: Key) -> bool:
    plain = {name: dimensions(shape) for name, shape in _PLAIN_OPERAND.findall(key.operands)}
    source, weight = plain.get("input", []), plain.get("weight", [])
    # A 1x1 window is a product, which reads the weight where it lies.
    if prod(weight[2:]) == 1 or prod(weight) < _LARGE_WEIGHT:
        return False
    rank = len(weight) - 2
    return prod(source[: -rank - 1]) * prod(source[-rank:]) <= _FEW_POSITIONS


def reorders(cache: Cache, is_primcaches: bool, past_first_pass: bool) -> Iterator[Finding]:
    """Weights that are reordered as often as they are used, and other costly reorders."""
    executed = [key for key in cache.keys.values() if key.primitive == "reorder" and key.executions]
    if not executed:
        return
    uses: Counter[tuple[str, int]] = Counter()
    for key in cache.keys.values():
        # The pass that computes the weights' gradient never reads them.
        if "backward_weights" not in key.variant and (elements := weight_elements(key)):
            uses[_layout(_WEIGHTS_LAYOUT, key), elements] += key.executions
    of_weights: defaultdict[tuple[str, int], list[Key]] = defaultdict(list)
    others: list[Key] = []
    for key in executed:
        target = _layout(_TARGET_LAYOUT, key), prod(dimensions(key.problem))
        (of_weights[target] if target in uses else others).append(key)

    repeated = [
        key
        for target, keys in of_weights.items()
        if sum(k.executions for k in keys) >= max(_LEAST_REPEATS, uses[target] * _EVERY_CALL_SHARE)
        for key in keys
    ]
    is_training = any("backward" in key.variant for key in cache.keys.values())
    is_notable = sum(key.exec_ms for key in repeated) > cache.exec_ms * _NOTABLE_SHARE
    # In a first pass, layers of one shape that pack once each look like one that never stops.
    # Training can't end these reorders, only make their share small.
    if repeated and past_first_pass and (is_notable or not is_training):
        yield _weight_reorders(cache, repeated, is_primcaches, is_training)
    calls, ms = sum(key.executions for key in others), sum(key.exec_ms for key in others)
    if calls >= _LEAST_REPEATS and ms > cache.exec_ms * _NOTABLE_SHARE:
        yield _other_reorders(cache, others, is_primcaches)


def _weight_reorders(
    cache: Cache, keys: list[Key], is_primcaches: bool, is_training: bool
) -> Finding:
    calls, ms = sum(key.executions for key in keys), sum(key.exec_ms for key in keys)
    if is_training:
        advice = (
            "Training changes the weights at every step, so they can't be packed ahead. A larger "
            "batch spreads the cost."
        )
    elif is_primcaches:
        advice = f"Pack them once, with {_HOW_TO_PACK}."
    else:
        advice = (
            "Pack them once. In PyTorch: primcache.optimize(model), or torch.compile with "
            "TORCHINDUCTOR_FREEZING=1. Elsewhere, freeze the model so that weights are constants."
        )
    return Finding(
        "weight-reorders",
        "reorder",
        f"Weights are reordered on every call: {counted(calls, 'reorder')}, "
        f"{share(ms, cache.exec_ms)} of execution time.",
        advice,
        ms,
        facts={"executions": calls},
    )


def _other_reorders(cache: Cache, keys: list[Key], is_primcaches: bool) -> Finding:
    routes: defaultdict[tuple[str, str], float] = defaultdict(float)
    for key in keys:
        routes[_layout(_SOURCE_LAYOUT, key), _layout(_TARGET_LAYOUT, key)] += key.exec_ms
    source, target = max(routes, key=lambda route: routes[route])
    calls, ms = sum(key.executions for key in keys), sum(routes.values())
    # primcache merges dimensions, so its reorders of images are printed with a lower rank.
    convolves = any(key.primitive == "convolution" for key in cache.keys.values())
    if source == target:
        advice = "These copy or convert data. Keep one data type, and dense tensors, throughout."
    elif convolves and (is_primcaches or {source, target} & _CHANNELS_FIRST):
        layout = "channels_last_3d" if {source, target} & {"abcde", "ncdhw"} else "channels_last"
        advice = (
            "Keep activations channels-last, which convolutions take as they are. In PyTorch: "
            f".to(memory_format=torch.{layout}) on the model and its input."
        )
    else:
        advice = "Keep tensors in one layout from operator to operator, and convert at the ends."
    return Finding(
        "reorders",
        "reorder",
        f"{counted(calls, 'reorder')} of data took {share(ms, cache.exec_ms)} of execution time, "
        f"most of all {source} to {target}.",
        advice,
        ms,
        facts={"executions": calls},
    )


def _layout(pattern: re.Pattern[str], key: Key) -> str:
    match = pattern.search(key.operands)
    return match[1] if match else "?"
