import itertools

import pytest
import torch
from support.calls import CALLS, WITH_IN_PLACE_FORM, call, in_their_kernels, without_fallbacks
from support.outcomes import in_onednn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import primcache

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

VARIANTS = [
    call("softmax", (2, 3, 4), dim=1),
    call("softmax", (), dim=0),
    call("log_softmax", (3, 4), dim=0),
    call("leaky_relu", (9,), negative_slope=-0.5),
    call("elu", (9,), alpha=-2.0),
    call("gelu", (9,), approximate="tanh"),
    call("softplus", (9,), beta=2.0),
    call("hardtanh", (9,), min_val=-2.0, max_val=0.5),
    call("add", (3, 4), (3, 1), alpha=0.5),
    call("sub", (3, 4), (), alpha=-2),
    *(call(name, (3, 4), other=2.5) for name in ("add", "sub", "mul")),
    *(call("matmul", first, (4,)) for first in [(4,), (3, 4), (2, 3, 4)]),
    *(call("matmul", first, (4, 5)) for first in [(4,), (3, 4)]),
    *(call("matmul", first, (2, 4, 5)) for first in [(4,), (3, 4), (3, 1, 3, 4)]),
    call("addmm", (3, 1), (3, 4), (4, 5), beta=0.5, alpha=-2),
    call("addmm", (3, 5), (3, 4), (4, 5), beta=0),
    call("linear", (4,), (5, 4)),
    call("linear", (4,), (5, 4), (5,)),
    call("linear", (3, 4), (5, 4), (1,), (3, 1)),
    call("linear", (3, 4), (5, 4), (5,), (3, 5), activation="gelu"),
    call("conv1d", (4, 7), (6, 2, 2), (6,), padding="same", groups=2),
    call("conv1d", (2, 4, 7), (6, 4, 1), stride=2),
    call("conv2d", (1, 3, 5, 5), (4, 3, 2, 3), padding="same", dilation=(1, 2)),
    call("conv2d", (1, 8, 5, 5), (8, 1, 3, 3), stride=2, padding=1, groups=8),
    call("conv2d", (1, 3, 4, 4), (4, 3, 3, 3), (4,), (1, 4, 2, 2), activation="silu"),
    call("layer_norm", (2, 3, 4), normalized_shape=(3, 4)),
    call("layer_norm", (2, 6), (6,), normalized_shape=(6,), eps=0.1),
    call("rms_norm", (2, 3, 4), normalized_shape=(3, 4), eps=0.1),
    call("group_norm", (2, 4, 3, 2), num_groups=2),
]


def _derivatives(function, leaves, depth):
    """The result, then the gradients of its sum of sines, then those of theirs."""
    found = latest = [function(*leaves)]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    for _ in range(depth):
        loss = sum(value.sin().sum() for value in latest)
        latest = torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
        found = [*found, *latest]
    return found


def assert_same_derivatives(ours, eager, leaves, depth=2, guard=None):
    """Against float64, within 1e-4 of each tensor's largest element."""
    with guard or primcache.override(strict=True):
        actual = _derivatives(ours, leaves, depth)
    wide = [leaf.detach().double().requires_grad_(leaf.requires_grad) for leaf in leaves]
    for found, exact in zip(actual, _derivatives(eager, wide, depth), strict=True):
        assert found.dtype == torch.float32
        scale = max(exact.abs().max().item(), 1)
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=1e-4 * scale)


def _depth(example):
    return 1 if example.name == "hardsigmoid" else 2  # torch has no second derivative for it


def _choices(count):
    """Each way for at least one operand to require grad."""
    return [wants for wants in itertools.product([True, False], repeat=count) if any(wants)]


@pytest.mark.parametrize("example", CALLS + VARIANTS, ids=str)
def test_first_and_second_derivatives(example):
    for wants in _choices(len(example.shapes)):
        leaves = list(map(torch.Tensor.requires_grad_, example.operands(), wants))
        guard = without_fallbacks(example)
        assert_same_derivatives(example.ours, example.eager, leaves, _depth(example), guard)


@pytest.mark.parametrize("example", CALLS, ids=str)
def test_a_backward_pass_that_builds_no_graph_and_a_batched_one(example):
    leaves = example.operands(requires_grad=True)
    with in_their_kernels([example]):
        result = example.ours(*leaves)
    expected, seeds = example.eager(*leaves), torch.randn(2, *result.shape)
    for seed, batched in [(seeds[0], False), (seeds, True)]:
        gradients = [
            torch.autograd.grad(value, leaves, seed, retain_graph=True, is_grads_batched=batched)
            for value in (result, expected)
        ]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("target", ["whole", "slice", "transposed"])
@pytest.mark.parametrize("example", WITH_IN_PLACE_FORM, ids=str)
def test_in_place_forms(example, target):
    def view_of(base):
        return {"whole": base, "slice": base[1:], "transposed": base.T[1:, 1:].T}[target]

    def others_for(view, others):
        return [other[: view.shape[1]] for other in others]

    def ours(first, *others):
        base = first.clone()
        view = view_of(base)
        assert example.in_place(view, *others_for(view, others)) is view
        return base

    def eager(first, *others):
        base, view = first.clone(), view_of(first)
        view_of(base).copy_(example.eager(view, *others_for(view, others)))
        return base

    for wants in _choices(len(example.shapes)):
        leaves = list(map(torch.Tensor.requires_grad_, example.operands(), wants))
        assert_same_derivatives(ours, eager, leaves, _depth(example))


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum", "minimum"])
def test_an_overwritten_second_operand_has_the_gradient_of_its_old_values(name, shift):
    def ours(leaf):
        base = leaf.clone()
        getattr(primcache, f"{name}_")(base[:6], base[shift : 6 + shift])
        return base

    def eager(leaf):
        return torch.cat([getattr(torch, name)(leaf[:6], leaf[shift : 6 + shift]), leaf[6:]])

    assert_same_derivatives(ours, eager, [(torch.rand(8) + 1).requires_grad_()])


def _notices_write(function, leaves, index):
    values = [leaf.clone() for leaf in leaves]
    values.append(function(*values))
    with torch.no_grad():
        values[index].add_(1)
    try:
        values[-1].sum().backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


@pytest.mark.parametrize("example", CALLS, ids=str)
def test_a_write_to_a_saved_tensor_is_caught_as_in_eager(example):
    leaves = example.operands(requires_grad=True)
    for index in range(len(leaves) + 1):
        with without_fallbacks(example):
            caught = _notices_write(example.ours, leaves, index)
        expected = _notices_write(example.eager, leaves, index)
        if example.name == "scaled_dot_product_attention":
            # Like eager's flash kernel it saves every operand. Eager's other one saves copies.
            expected = index < len(leaves)
        assert caught == expected, index


def test_our_write_to_a_tensor_that_torch_saved_is_caught():
    result = torch.randn(8, requires_grad=True).exp()
    with in_onednn(), torch.no_grad():
        primcache.silu_(result)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["linear", "matmul", "bmm", "addmm"])
def test_each_wanted_backward_product_runs_in_onednn(name):
    example = next(example for example in CALLS if example.name == name)
    factors = slice(1, 3) if name == "addmm" else slice(0, 2)
    for wants in _choices(len(example.shapes)):
        result = example.ours(*map(torch.Tensor.requires_grad_, example.operands(), wants))
        with in_onednn(sum(wants[factors])):
            result.sum().backward()


@pytest.mark.parametrize("destination", ["leaf", "view of a leaf", "one of several views", "out="])
def test_a_write_that_autograd_forbids_changes_nothing(destination):
    leaf = torch.ones(2, 4, requires_grad=True)
    out = {
        "leaf": leaf,
        "view of a leaf": leaf[0],
        "one of several views": leaf.clone().unbind()[0],
        "out=": torch.ones(2, 4),
    }[destination]
    arguments = {"input": leaf, "out": out} if destination == "out=" else {"input": out}
    with pytest.raises(primcache.InplaceError):
        (primcache.exp if destination == "out=" else primcache.exp_)(**arguments)
    assert out.eq(1).all()


def test_an_operand_that_cannot_be_saved_is_refused_before_the_write():
    with torch.inference_mode():
        factor = torch.full((4,), 3.0)
    out = torch.ones(4, requires_grad=True).clone()
    with primcache.override(route="onednn"), pytest.raises(RuntimeError, match="inference tensor"):
        primcache.mul_(out, factor)
    assert out.eq(1).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def block(input, weight):
        return primcache.gelu_(primcache.linear(input, weight))

    leaves = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    expected = torch.autograd.grad(block(*leaves).sum(), leaves)
    checkpoint(block, *leaves, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))


class _Subclass(torch.Tensor):
    pass


def _forward_mode(function, operands):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(operand, operand.cos()) for operand in operands]
        return tuple(forward_ad.unpack_dual(function(*duals)))


TRANSFORMS = {
    "subclass": lambda function, operands: function(*(x.as_subclass(_Subclass) for x in operands)),
    "meta": lambda function, operands: function(*(x.to("meta") for x in operands)),
    "vmap": lambda function, operands: torch.vmap(function)(
        *(torch.stack([x, 2 * x]) for x in operands)
    ),
    "grad": lambda function, operands: torch.func.grad(lambda xs: function(*xs).sum())(operands),
    "jvp": lambda function, operands: torch.func.jvp(function, tuple(operands), tuple(operands)),
    "functionalize": lambda function, operands: torch.func.functionalize(function)(*operands),
    "forward mode": _forward_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_get_torchs_answer_as_a_counted_fallback(transform):
    forms = [(example, example.ours) for example in CALLS]
    forms += [
        (example, lambda first, *rest, write=example.in_place: write(first.clone(), *rest))
        for example in WITH_IN_PLACE_FORM
    ]
    for example, function in forms:
        operands = example.operands()
        with primcache.record() as recording:
            result = TRANSFORMS[transform](function, operands)
        expected = TRANSFORMS[transform](example.eager, operands)
        assert type(result) is type(expected), example
        torch.testing.assert_close(result, expected, msg=str(example))
        assert [event.outcome for event in recording.events] == ["fallback"], example
