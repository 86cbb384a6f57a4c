"""NumPy's, JAX's and other producers' arrays, wherever a tensor goes."""

import inspect
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.outcomes import on_route
from torch.testing import assert_close

import primcache
from primcache.ops.table import PUBLIC
from primcache.pytorch import arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Producer:
    """Speaks DLPack, and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


def values(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.1, 2, shape).astype("float32")


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def arguments_of(name):
    if "conv" in name or "pool" in name:
        rank = int(name[-2])
        rest = (values(4, 4, *[3] * rank), values(4)) if "conv" in name else (2,)
        return values(2, 4, *[5] * rank), *rest
    special = {
        "addmm": (values(4), values(3, 5), values(5, 4)),
        "interpolate": (values(2, 4, 5), 10),
        "batch_norm": (values(2, 4, 5), values(4), values(4)),
        "prelu": (values(2, 4, 5), values(4)),
        "linear": (values(3, 5), values(4, 5), values(4)),
        "layer_norm": (values(3, 5), (5,), values(5), values(5)),
        "rms_norm": (values(3, 5), (5,), values(5)),
        "group_norm": (values(2, 4, 5), 2, values(4), values(4)),
        "scaled_dot_product_attention": (*values(3, 1, 2, 4, 8), values(4, 4)),
    }
    parameters = inspect.signature(getattr(primcache, name)).parameters.values()
    return special.get(
        name, tuple(values(sum(it.default is it.empty for it in parameters), 2, 4, 4))
    )


def converted(convert, arguments):
    return [convert(each) if isinstance(each, np.ndarray) else each for each in arguments]


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize(
    ("convert", "kind"),
    [(np.asarray, np.ndarray), (jnp.asarray, jnp.ndarray), (Producer, np.ndarray)],
    ids=["numpy", "jax", "dlpack"],
)
def test_every_operator_shares_its_plan_and_its_bits_with_tensors(name, convert, kind):
    function, arguments = getattr(primcache, name), arguments_of(name)
    with primcache.record() as recording:
        expected = function(*converted(torch.from_numpy, arguments))
        result = function(*converted(convert, arguments))
    assert isinstance(result, kind)
    np.testing.assert_array_equal(result, expected.numpy(), strict=True)
    first, second = recording.events
    assert (second.outcome, second.key, second.impl) == ("hit", first.key, first.impl)
    assert second.site.startswith(__file__)


def test_nothing_is_copied():
    for array in (values(4, 6)[:, ::2].T, read_only(values(4)), np.broadcast_to(values(4), (3, 4))):
        assert arrays.as_tensor("", array).data_ptr() == array.ctypes.data
    for dtype in (jnp.float32, jnp.bfloat16):
        array = jnp.ones((4, 6), dtype)
        assert arrays.as_tensor("", array).data_ptr() == array.unsafe_buffer_pointer()


ODD_FORMS = {
    "plain": np.array,
    "backwards": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda array: array.astype(">f4"),
    "unaligned": unaligned,
    "a record's field": lambda array: np.rec.fromarrays([array, array.astype("uint8")]).f0,
}


@pytest.mark.parametrize("route", ["fastest", "onednn"])
@pytest.mark.parametrize("form", ODD_FORMS.values(), ids=ODD_FORMS)
def test_odd_arrays_are_read_and_written(form, route):
    expected = torch.from_numpy(values(4, 6)).softmax(-1).numpy()
    array, out = form(values(4, 6)), form(np.zeros((4, 6), "float32"))
    with on_route(route), primcache.record() as recording:
        result = primcache.softmax(array)
        assert primcache.softmax(array, out=out) is out
        assert primcache.softmax_(array) is array
    for each in (result, out, array):
        assert_close(each.astype("float32"), expected)
    assert [event.outcome for event in recording.events] == ["miss", "hit", "bypass"]


def test_a_producer_with_negative_strides():
    array = values(4, 6)[::-1]
    assert_close(primcache.relu(Producer(array)), array.copy())


@pytest.mark.parametrize("source", [slice(0, -1), slice(-2, None, -1)])
def test_overlapping_views_are_read_before_they_are_written(source):
    array = values(100)
    expected = array[1:] + array[source]
    with primcache.record() as recording:
        primcache.add_(array[1:], array[source])
    assert_close(array[1:], expected)
    assert [event.reason for event in recording.events] == ["inplace"]


def test_a_writable_producer_is_returned_as_given():
    out = Producer(np.zeros(5, "float32"))
    assert primcache.exp(values(5), out=out) is out
    assert_close(out.array, np.exp(values(5)))


@pytest.mark.parametrize(
    "make",
    [
        read_only,
        jnp.asarray,
        partial(jnp.asarray, dtype=jnp.bfloat16),
        lambda array: Producer(read_only(array)),
        lambda array: np.lib.stride_tricks.as_strided(array, (2, 3), (0, 4)),
        lambda array: np.lib.stride_tricks.as_strided(array, (2, 3), (0, 4))[:, ::-1],
    ],
)
def test_a_refused_destination_is_unchanged(make):
    given = make(values(2, 3))
    held = getattr(given, "array", given)
    before = np.array(held)
    for call in (primcache.exp_, lambda out: primcache.exp(values(2, 3), out=out)):
        with pytest.raises(primcache.InplaceError, match="exp: expected a"):
            call(given)
    np.testing.assert_array_equal(held, before)


def test_arrays_that_cannot_be_read():
    with pytest.raises(ValueError, match=r"on the CPU, got DLPack device \(2, 0\)"):
        primcache.relu(Producer(values(3), (2, 0)))
    with pytest.raises(TypeError, match="got a MaskedArray"):
        primcache.relu(np.ma.masked_less(values(3), 1))
    with pytest.raises(TypeError, match="of numbers, got dtype object"):
        primcache.relu(np.array([None]))


def test_float64_falls_back_and_stays_an_array():
    with primcache.record() as recording:
        assert_close(primcache.exp(np.ones(3)), np.exp(np.ones(3)))
    assert recording.events[0].reason == "dtype"


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_bfloat16(convert):
    result = primcache.mul(convert(values(2, 3), dtype=jnp.bfloat16), 2)
    assert result.dtype == jnp.bfloat16
    np.testing.assert_array_equal(result, values(2, 3).astype(jnp.bfloat16) * 2)


def test_the_first_array_or_tensor_gives_the_kind():
    tensor = torch.ones(3, requires_grad=True)
    assert type(primcache.sub(2.0, values(3))) is np.ndarray
    assert type(primcache.mul(values(3), tensor)) is np.ndarray
    primcache.mul(tensor, values(3)).sum().backward()
    assert_close(tensor.grad.numpy(), values(3))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.profiler.profile, "autocast"])
@pytest.mark.parametrize(
    "weight_of", [primcache.pack, lambda it: torch.tensor(it).requires_grad_()]
)
@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_a_fused_layer_is_one_call(weight_of, context):
    input, weight, residual = values(3, 5), values(4, 5), values(3, 4)
    expected = F.gelu(torch.from_numpy(input @ weight.T + residual))
    context = partial(torch.autocast, "cpu") if context == "autocast" else context
    with context(), primcache.record() as recording:
        result = primcache.linear(input, weight_of(weight), residual=residual, activation="gelu")
    assert_close(result, expected.numpy())
    (event,) = recording.events
    assert event.outcome == "miss"
    assert "residual" in event.operands
