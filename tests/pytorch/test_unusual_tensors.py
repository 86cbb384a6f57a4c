"""Tensors whose pointers don't mean what they seem to, and calls that something else must see."""

import numpy as np
import pytest
import torch
from support.outcomes import in_onednn
from support.pointwise import NAMES, plain_call
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import primcache

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(prototype|beta state|deprecated|Sparse invariant)"
)


class Tagged(torch.Tensor):
    pass


def values():
    return torch.linspace(-2, 2, 12).view(3, 4)


def nested(layout):
    return torch.nested.nested_tensor([values(), values()[:2]], layout=layout)


KINDS = {
    "negative bit": (lambda: values()._neg_view(), "layout"),
    "conjugate bit": (lambda: torch.complex(values(), values()).conj(), "dtype"),
    "sparse": (lambda: values().to_sparse(), "layout"),
    "csr": (lambda: values().to_sparse_csr(), "layout"),
    "mkldnn": (lambda: values().to_mkldnn(), "layout"),
    "nested": (lambda: nested(torch.strided), "layout"),
    "jagged": (lambda: nested(torch.jagged), "subclass"),
    "meta": (lambda: values().to("meta"), "device"),
    "subclass": (lambda: values().as_subclass(Tagged), "subclass"),
    "storage-less zeros": (lambda: torch._efficientzerotensor((3, 4)), "unimplemented"),
    "quantized": (lambda: torch.quantize_per_tensor(values(), 0.1, 0, torch.qint8), "dtype"),
}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.layout, actual.device) == (expected.layout, expected.device)
    if expected.is_nested:
        actual, expected = actual.unbind(), expected.unbind()
    elif expected.layout != torch.strided:
        actual, expected = actual.to_dense(), expected.to_dense()
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_unusual_tensor_gets_torchs_answer(kind):
    make, reason = KINDS[kind]
    for name in NAMES:
        with in_onednn():
            plain_call(name, values(), values()).run()
        tensor = make()
        call = plain_call(name, tensor, tensor)
        try:
            expected = call.eager()
        except (RuntimeError, TypeError) as error:
            with pytest.raises(type(error)):
                call.run()
            continue
        with primcache.record() as recording:
            assert_same(call.run(), expected)
        assert [(event.outcome, event.reason) for event in recording.events] == [
            ("fallback", reason)
        ]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "storage-less zeros"])
def test_unusual_tensor_in_place(kind):
    make, _ = KINDS[kind]
    write, eager = (
        (primcache.exp_, torch.exp_) if kind == "conjugate bit" else (primcache.relu_, torch.relu_)
    )
    tensor = make()
    assert write(tensor) is tensor
    assert_same(tensor, eager(make()))


def test_negative_bit_destination():
    out = torch.full((3, 4), torch.nan)._neg_view()
    torch.testing.assert_close(primcache.exp(values(), out=out), values().exp())


def test_destination_on_another_device_is_refused():
    with pytest.raises(primcache.InplaceError, match="on cpu, got one on meta"):
        primcache.exp(values(), out=values().to("meta"))


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["none", "device"])
def test_storage_resized_to_nothing_is_an_error(offset, dtype, mode):
    sound = values().to(dtype)
    freed = torch.ones(16, dtype=dtype)[offset : offset + 12].view(3, 4)
    primcache.add(freed, sound, out=freed)
    freed.untyped_storage().resize_(0)
    for attempt in (
        lambda: primcache.softmax(freed),
        lambda: primcache.relu_(freed),
        lambda: primcache.add(sound, freed),
        lambda: primcache.exp(sound, out=freed),
    ):
        context = torch.device("cpu") if mode == "device" else torch.enable_grad()
        with context, pytest.raises(RuntimeError, match=r"\(3, 4\), got a storage of 0 bytes"):
            attempt()


def test_copy_on_write_is_read_without_a_copy_and_written_apart():
    original = values()
    clone = original._lazy_clone()
    with in_onednn(2):
        primcache.exp(clone)
        assert torch._C._is_cow_tensor(clone)
        primcache.add_(clone, original)
    assert torch.equal(original, values())
    assert torch.equal(clone, 2 * values())


@pytest.mark.parametrize("route", ["onednn", "fastest"])
@pytest.mark.parametrize("shift", [0, 1, 2, 4, 6])
def test_misaligned_tensors_of_separate_storages_that_overlap(shift, route):
    memory = bytearray(b"\x3f" * 200)
    source = torch.frombuffer(memory, dtype=torch.float32, count=40, offset=1)
    out = torch.frombuffer(memory, dtype=torch.float32, count=40, offset=1 + shift)
    source.copy_(torch.randn(40))
    expected, before = source.clone().softmax(0), bytes(memory)
    with primcache.override(route=route):
        primcache.softmax(source, out=out)
    torch.testing.assert_close(out, expected)
    assert memory[: 1 + shift] == before[: 1 + shift]
    assert memory[161 + shift :] == before[161 + shift :]


def test_overlap_is_seen_through_numpy_and_across_dtypes():
    array = np.arange(41, dtype=np.float32)
    with in_onednn(2):
        primcache.add_(torch.from_numpy(array[1:]), torch.from_numpy(array[:-1]))
        counts = torch.arange(40, dtype=torch.int32)
        roots = primcache.sqrt(counts, out=counts.view(torch.float32))
    assert array[1:].tolist() == list(range(1, 81, 2))
    torch.testing.assert_close(roots, torch.arange(40).sqrt())


def program(x):
    return primcache.add_(primcache.softmax(primcache.mish(x)), 1.5)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_tracers_record_the_computation(tracer):
    program(values())
    before = primcache.stats()
    traced = tracer(program, values())
    assert (primcache.stats() - before).fallbacks["tracing"] >= 3
    other = torch.randn(3, 4)
    torch.testing.assert_close(traced(other), torch.nn.functional.mish(other).softmax(-1) + 1.5)


def test_modes_see_the_call():
    seen = []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    x = values()
    for base, hook, expected in [
        (TorchDispatchMode, "__torch_dispatch__", torch.ops.aten.exp.default),
        (TorchFunctionMode, "__torch_function__", torch.exp),
    ]:
        with type("Watcher", (base,), {hook: watch})():
            result = primcache.exp(x)
        assert expected in seen
        assert torch.equal(result, x.exp())


def test_fake_tensors_and_function_transforms():
    with FakeTensorMode():
        assert program(torch.empty(5, 6)).shape == (5, 6)
    for transform in (torch.vmap, torch.func.functionalize):
        torch.testing.assert_close(transform(program)(values()), program(values()))


def test_default_device_and_dtype():
    x, counts = values(), torch.arange(4)
    with torch.device("meta"), in_onednn():
        result = primcache.exp(x)
    torch.testing.assert_close(result, x.exp())
    assert primcache.exp(counts).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert primcache.exp(counts).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
