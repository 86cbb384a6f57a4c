import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support.comparison import assert_same_bits
from support.dense import assert_product
from support.outcomes import in_onednn, in_our_kernel

import primcache

STORED = Path(__file__).parents[1] / "data" / "packed_weight_format_1.pickle"


def _through_torch_save(packed):
    file = io.BytesIO()
    torch.save({"weight": packed}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["weight"]


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), _through_torch_save],
    ids=["copy", "deepcopy", "pickle", "torch.save"],
)
@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_a_copy_holds_plain_values_and_gives_the_same_bits(name, duplicate):
    input, weight = torch.randn(3, 20), torch.randn(24, 20)
    if name == "conv2d":
        input = torch.randn(1, 8, 5, 5)
        weight = torch.randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    packed, function = primcache.pack(weight), getattr(primcache, name)
    with in_onednn(2):
        expected = function(input, packed)
        other = duplicate(packed)
        assert other.nbytes == 0
        result = function(input, other)
    assert_same_bits(result, expected)
    assert result.stride() == expected.stride()
    assert_same_bits(other.unpack(), weight)


def test_a_stored_pickle_of_format_1_opens():
    """Never regenerate the file: users hold ones like it."""
    packed = pickle.loads(STORED.read_bytes())
    assert_same_bits(packed.unpack(), torch.arange(12.0).reshape(3, 4))
    with in_onednn():
        assert primcache.linear(torch.ones(4), packed).tolist() == [6, 22, 38]


def test_an_unknown_format_is_refused():
    restore, (_, values) = primcache.pack(torch.ones(2, 2)).__reduce__()
    with pytest.raises(ValueError, match="format 1 or 2, got format 99"):
        restore(99, values)


def test_writes_reach_no_snapshot():
    weight = torch.ones(8, 16)
    packed = primcache.pack(weight)
    weight.zero_()
    packed.unpack().zero_()
    with in_onednn():
        assert primcache.linear(torch.ones(2, 16), packed).eq(16).all()


def test_one_layout_serves_every_row_count():
    weight = torch.randn(200, 300)
    packed, buffers = primcache.pack(weight), []
    for rows in (1, 512, 3, 1, 77, 2100):
        input = torch.randn(rows, 300)
        with in_onednn():
            result = primcache.linear(input, packed)
        assert_product(result, "linear", input, weight, length=300)
        buffers += [buffer for _, buffer in packed._layouts.values()]
    assert all(buffer is buffers[0] for buffer in buffers)
    assert weight.nbytes <= packed.nbytes < 2 * weight.nbytes


@pytest.mark.parametrize("window", [1, 3])
def test_at_most_one_layout_serves_every_image_size(window):
    weight = torch.randn(64, 32, window, window)
    packed, buffers = primcache.pack(weight), []
    for batch, size in [(1, 7), (4, 20), (1, 3), (1, 57)]:
        input = torch.randn(batch, 32, size, size)
        with in_onednn():
            result = primcache.conv2d(input, packed)
        assert_product(result, "conv2d", input, weight, length=32 * window**2)
        buffers += [buffer for _, buffer in packed._layouts.values()]
    assert all(buffer is buffers[0] for buffer in buffers)
    assert packed.nbytes < 2 * weight.nbytes


def test_one_weight_serves_other_thread_counts_and_other_filters():
    input, weight = torch.randn(1, 32, 12, 12), torch.randn(32, 32, 3, 3)
    packed = primcache.pack(weight)
    for threads in (2, 1, 4, 2):
        torch.set_num_threads(threads)
        for options in ({}, {"stride": 2, "padding": 1}, {"dilation": 2}):
            with in_onednn():
                result = primcache.conv2d(input, packed, **options)
            assert_product(result, "conv2d", input, weight, length=288, **options)


def test_only_the_input_gets_a_gradient_even_if_packed_in_inference_mode():
    weight, input = torch.randn(4, 8, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    with torch.inference_mode():
        packed = primcache.pack(weight)
    with in_onednn(2):
        primcache.linear(input, packed).sum().backward()
    assert weight.grad is None
    torch.testing.assert_close(input.grad, weight.detach().sum(0).expand(2, 8))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.complex64], ids=str)
def test_a_dtype_that_onednn_lacks_falls_back(dtype):
    packed = primcache.pack(torch.ones(2, 3, 2, dtype=dtype))
    with primcache.record() as recording:
        assert primcache.conv1d(torch.ones(1, 3, 4, dtype=dtype), packed).eq(6).all()
    assert recording.events[0].reason == "dtype"


class _Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        ([[1.0]], TypeError, "got list"),
        (torch.ones(2, 2).as_subclass(_Subclass), TypeError, "got _Subclass"),
        (torch.ones(3), ValueError, r"2 to 5 dimensions, got shape \(3,\)"),
        (torch.ones(2, 2, device="meta"), ValueError, "on meta"),
        (torch.eye(2).to_sparse(), ValueError, "sparse"),
    ],
)
def test_what_cannot_be_packed_is_refused(weight, error, message):
    with pytest.raises(error, match=message):
        primcache.pack(weight)


@pytest.mark.parametrize(("precision", "kernel"), [("int8", "int8"), ("bfloat16", "16-bit")])
@pytest.mark.parametrize("strides", [(1, 7), (48, 1), (48, 2), (24, 1)])
def test_a_product_of_our_own_writes_only_its_destination(precision, kernel, strides):
    packed = primcache.pack(torch.randn(24, 8), precision=precision)
    for rows in (5, 7, 1):
        input, memory = torch.randn(rows, 8), torch.zeros(2, 7 * 48)
        actual, expected = (each.as_strided((rows, 24), strides) for each in memory)
        with in_our_kernel(kernel, 2):
            expected.copy_(primcache.linear(input, packed))
            primcache.linear(input, packed, out=actual)
        assert_same_bits(*memory)
