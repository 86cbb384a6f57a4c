"""Who computes what on each kind of processor, and that the manual says so."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from support.comparison import assert_same_bits
from support.outcomes import ISAS, with_features
from torch import nn

import primcache
from primcache.core import native
from primcache.core.binding import Binding, Signature
from primcache.core.dtypes import BFLOAT16, FLOAT32, INT8
from primcache.core.layout import Meta
from primcache.core.operator import Packed
from primcache.kernels import routing
from primcache.ops.convolution import CONV2D
from primcache.ops.products import LINEAR

ROOT = Path(__file__).parents[2]
PROCESSORS = {
    "Zen 3": {"AVX2"},
    "Ice Lake": {"AVX2", "VNNI"},
    "Zen 5": {"AVX2", "VNNI", "AVX512-BF16", "oneDNN's bfloat16"},
    "Sapphire Rapids": {"AVX2", "VNNI", "AVX512-BF16", "oneDNN's bfloat16", "AMX"},
}


def first_choice(op, shapes, dtype, stored, attributes):
    input, weight = (Meta.dense(shape, dtype) for shape in shapes)
    operands = input, Packed(weight, True, stored, of_model=True), None, None
    candidate = next(iter(op.candidates(op.problem(2, *operands, *attributes))))
    if candidate.name not in ("primcache:int8", "primcache:16-bit", "primcache:product"):
        return candidate.name.removeprefix("primcache:")
    (step,) = Binding(Signature(op, operands, attributes, 2)).solution.steps.items
    uses_dot = getattr(step, "product", step).uses_dot
    return candidate.name.removeprefix("primcache:") + " by dot" * uses_dot


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        (FLOAT32, FLOAT32, ["product"] * 4),
        (FLOAT32, INT8, ["int8", "int8 by dot", "int8 by dot", "int8-onednn"]),
        # The instruction would round the float32 input.
        (FLOAT32, BFLOAT16, ["16-bit"] * 4),
        (BFLOAT16, BFLOAT16, ["16-bit", "16-bit", "16-bit by dot", "onednn"]),
    ],
)
def test_a_models_linear_layer_on_each_processor(dtype, stored, expected):
    for features, name in zip(PROCESSORS.values(), expected, strict=True):
        with with_features(*features):
            assert first_choice(LINEAR, [(4, 64), (32, 64)], dtype, stored, (None,)) == name


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        (FLOAT32, FLOAT32, ["winograd"] * 4),
        (FLOAT32, BFLOAT16, ["winograd"] * 4),
        (BFLOAT16, BFLOAT16, ["winograd", "winograd", "product by dot", "onednn"]),
    ],
)
def test_a_models_convolution_on_each_processor(dtype, stored, expected):
    shapes, attributes = [(1, 64, 9, 9), (64, 64, 3, 3)], ((1,), (1,), None, (1,), 1, None)
    for features, name in zip(PROCESSORS.values(), expected, strict=True):
        with with_features(*features):
            assert first_choice(CONV2D, shapes, dtype, stored, attributes) == name


def test_the_features_are_those_that_linux_lists():
    found = native.features(None)
    flags = set(re.search(r"^(?:flags|Features)\s*:(.*)", _cpuinfo(), re.M)[1].split())
    if found.is_emulated:
        flags |= {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16"}
        flags.add("avx_vnni")
    is_wide = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    assert found.isa == (2 if is_wide else {"avx2", "fma"} <= flags)
    assert found.has_byte_dot == (("avx512_vnni" if is_wide else "avx_vnni") in flags)
    assert found.has_bfloat16_dot == (is_wide and "avx512_bf16" in flags)
    assert native.features("avx2").has_byte_dot == ("avx_vnni" in flags)
    assert not native.features("avx2").has_bfloat16_dot
    assert native.features("portable") == (0, False, False, False)


def _cpuinfo():
    return Path("/proc/cpuinfo").read_text()


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@torch.no_grad()
def test_the_default_is_the_widest_and_naming_it_changes_no_kernel_and_no_bit(precision):
    layers = nn.Conv2d(64, 64, 3), nn.GELU(), nn.Linear(7, 70), nn.LayerNorm(70)
    model, input = (
        primcache.optimize(nn.Sequential(*layers), precision=precision),
        torch.randn(64, 9, 9),
    )
    found = []
    for cap in (None, ISAS[-1], "avx512"):
        primcache.configure(max_isa=cap)
        assert routing.isa() == ISAS[-1]
        with primcache.record() as recording:
            rows = model(input)[None]
            result = primcache.softmax(primcache.scaled_dot_product_attention(rows, rows, rows))
        found.append((result, [(event.impl, event.key) for event in recording.events]))
    for result, kernels in found:
        assert_same_bits(result, found[0][0])
        assert kernels == found[0][1]
        assert all(kernel for kernel, _ in kernels)


def test_a_dot_product_that_the_build_lacks_is_refused_and_never_run():
    primcache.configure(max_isa="portable")
    packed = primcache.pack(torch.ones(8, 8), precision="int8")
    with with_features("VNNI"), pytest.raises(RuntimeError, match="expected a dot-product"):
        primcache.linear(torch.ones(8), packed)


def test_no_other_module_asks_what_the_processor_has():
    asks = re.compile(r"native\.features\(|routing\.(features|isa)\(|\.isa (in|==)| in \w+\.isa")
    source = ROOT / "src" / "primcache"
    askers = {path.name for path in source.rglob("*.py") if asks.search(path.read_text())}
    assert askers == {"routing.py", "doctor.py"}, "the doctor only prints what the table sees"


def test_the_manual_has_the_table():
    lines = ["| operators | call | needs | `impl` |", "| --- | --- | --- | --- |"]
    for (operators, condition, needs), rows in itertools.groupby(routing.TABLE, lambda it: it[:3]):
        names = (f"`{row.candidate.name}`".replace("`onednn`", "oneDNN's") for row in rows)
        cells = operators, condition.text, needs or "", ", then ".join(names)
        lines.append(f"| {' | '.join(cells)} |".replace("|  |", "| |"))
    table = "\n".join(lines)
    manual = (ROOT / "docs" / "kernels.md").read_text()
    assert f"\n\n{table}\n\n" in manual, f"put this table in docs/kernels.md:\n{table}"
