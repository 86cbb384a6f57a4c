import io
from pathlib import Path

import pytest
import torch
from support.calls import BY_OWNER, CALLS, NOT_IN_ONEDNN, WITH_IN_PLACE_FORM, in_their_kernels
from support.dense import by_torch
from support.outcomes import in_onednn
from support.processes import run_python

import primcache
from primcache.ops.table import PUBLIC

BACKENDS = ["eager", "aot_eager"]


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch._dynamo.reset()


def _every(form, examples):
    functions = [getattr(example, form) for example in examples]

    def run(operands):
        return [
            function(first.clone(), *rest)
            for function, (first, *rest) in zip(functions, operands, strict=True)
        ]

    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("form", "examples"),
    [*(("ours", each) for each in BY_OWNER.values()), ("in_place", WITH_IN_PLACE_FORM)],
)
def test_every_operator_compiles_into_one_graph_with_its_gradients(form, examples, backend):
    operands = [example.operands(requires_grad=True) for example in examples]
    compiled = torch.compile(_every(form, examples), backend=backend, fullgraph=True)
    compiled(operands)
    with in_their_kernels(examples):
        results = compiled(operands)
    found = []
    for values in (results, _every("eager", examples)(operands)):
        loss = sum(value.sin().sum() for value in values)
        found.append((values, torch.autograd.grad(loss, [x for xs in operands for x in xs])))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


class Block(torch.nn.Module):
    """Packed and plain weights, fusion, Python numbers, a destination and symbolic sizes."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, 8))
        self.packed = primcache.pack(torch.randn(8, 8))
        self.filter = primcache.pack(torch.randn(8, 8, 3))

    def forward(self, x):
        y = primcache.linear(x, self.packed, activation="relu", residual=x)
        y = primcache.layer_norm(primcache.linear(y, self.weight), y.shape[-1:], eps=1e-3)
        y = primcache.conv1d(y.mT, self.filter, padding="same", activation="tanh").mT
        y = primcache.mul_(y.contiguous(), 0.5)
        return primcache.softmax(primcache.div(y, x.shape[1]))

    def by_torch(self, x):
        y = by_torch("linear", x, self.packed.unpack(), activation="relu", residual=x)
        y = by_torch("layer_norm", y @ self.weight.T, (8,), eps=1e-3)
        y = by_torch("conv1d", y.mT, self.filter.unpack(), padding="same", activation="tanh").mT
        return (y * 0.5 / x.shape[1]).softmax(-1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_dynamic_graph_serves_every_length_with_packed_weights(backend, training):
    block = Block()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    with torch.set_grad_enabled(training):
        compiled(torch.randn(2, 5, 8, requires_grad=training))
        for length in (7, 12):
            x = torch.randn(2, length, 8, requires_grad=training)
            with torch.compiler.set_stance("fail_on_recompile"), in_onednn(7) as recording:
                result = compiled(x)
            assert ":packed" in recording.events[0].operands
            torch.testing.assert_close(result, block.by_torch(x))
    if training:
        gradients = [
            torch.autograd.grad(value.square().sum(), [x, block.weight])
            for value in (result, block.by_torch(x))
        ]
        torch.testing.assert_close(*gradients)


def test_two_instances_that_share_a_graph_keep_their_own_packed_weights():
    x = torch.randn(2, 5, 8)
    for block in (Block(), Block()):
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), block.by_torch(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_in_a_compiled_function(backend):
    def project(x, packed, weight):
        with torch.autocast("cpu"):
            return primcache.matmul(primcache.linear(x, packed, activation="relu"), weight)

    x, first, second = torch.randint(-1, 2, (3, 8, 8)).float()
    compiled = torch.compile(project, backend=backend, fullgraph=True)
    expected = ((x @ first.T).relu() @ second).bfloat16()
    torch.testing.assert_close(compiled(x, primcache.pack(first), second), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_call_writes_to_its_destination(backend):
    def update(x, weight):
        primcache.linear(x, weight, residual=x, out=x)
        return primcache.sub(1.5, x, out=x)

    x, weight = torch.randn(2, 4, 4).unbind()
    x = x.clone()
    expected = 1.5 - (x @ weight.T + x)
    assert torch.compile(update, backend=backend, fullgraph=True)(x, weight) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.heavy
def test_compiling_may_be_the_first_use_in_a_process():
    run_python("""
        import torch, primcache

        @torch.compile(backend="aot_eager", fullgraph=True)
        def layer(x, weight):
            return primcache.softmax(primcache.linear(x, weight, activation="relu"))

        assert layer(torch.ones(2, 3), torch.ones(4, 3)).eq(0.25).all()
        assert primcache.stats().misses == 2, primcache.stats()
    """)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_saved_and_runs_in_onednn(strict):
    block, file = Block(), io.BytesIO()
    sizes = [{1: torch.export.Dim.AUTO}]
    with torch.no_grad():
        program = torch.export.export(
            block, (torch.randn(2, 5, 8),), dynamic_shapes=sizes, strict=strict
        )
    torch.export.save(program, file)
    file.seek(0)
    module, x = torch.export.load(file).module(), torch.randn(2, 9, 8, requires_grad=True)
    with in_onednn(7):
        result = module(x)
    expected = block.by_torch(x)
    torch.testing.assert_close(result, expected)
    # The graph was traced without gradients, so its activations are still fused.
    gradients = [torch.autograd.grad(value.square().sum(), x) for value in (result, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("examples", BY_OWNER.values(), ids=BY_OWNER)
def test_every_operator_exports(examples):
    class Everything(torch.nn.Module):
        forward = staticmethod(_every("ours", examples))

    operands = [example.operands() for example in examples]
    program = torch.export.export(Everything(), (operands,))
    targets = {str(node.target) for node in program.graph.nodes}
    assert targets >= {f"primcache.{example.name}.default" for example in examples}
    with in_their_kernels(examples):
        results = program.module()(operands)
    torch.testing.assert_close(results, _every("eager", examples)(operands))


def _exported(function, *operands):
    class Once(torch.nn.Module):
        forward = staticmethod(function)

    return torch.export.export(Once(), operands).module()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "example", [each for each in CALLS if PUBLIC[each.name].family == "dense"], ids=str
)
def test_an_exported_product_follows_autocast(example, dtype):
    # Small integers, so that every sum is exact.
    operands = [value.round().clamp(-1, 1).requires_grad_() for value in example.operands()]
    module, found = _exported(example.ours, *operands), []
    for function in (module, example.eager):
        with torch.autocast("cpu", dtype):
            result = function(*operands)
        assert result.dtype == dtype
        found.append((result, torch.autograd.grad(result.sum(), operands)))
    torch.testing.assert_close(*found)
    with in_onednn():
        assert module(*operands).dtype == torch.float32


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_autocast_leaves_an_exported_residual_and_float64_alone(dtype, packed):
    x, weight, residual = torch.randint(-1, 2, (3, 8, 8)).to(dtype).unbind()
    given = primcache.pack(weight) if packed else weight

    def layer(x, residual):
        return primcache.linear(x, given, activation="relu", residual=residual)

    module = _exported(layer, x, residual)
    x = x * 1.001  # which bfloat16 rounds away
    with torch.autocast("cpu"):
        expected = by_torch("linear", x, weight, activation="relu", residual=residual)
        torch.testing.assert_close(module(x, residual), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("example", CALLS, ids=str)
def test_opcheck(example):
    class Once(torch.nn.Module):
        forward = staticmethod(example.ours)

    operands = example.operands(requires_grad=True)
    module = torch.export.export(Once(), tuple(operands)).graph_module
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*operands)
    (node,) = (node for node in module.graph.nodes if str(node.target).startswith("primcache."))
    seen = torch.fx.node.map_arg(node.args, interpreter.env.get)
    seen = [list(value) if isinstance(value, list) else value for value in seen]
    with primcache.override(route="fastest" if example.name in NOT_IN_ONEDNN else "onednn"):
        verdicts = torch.library.opcheck(getattr(torch.ops.primcache, example.name).default, seen)
    assert set(verdicts.values()) == {"SUCCESS"}


def test_opcheck_with_a_scale_and_a_mask():
    scores, mask = torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    verdicts = torch.library.opcheck(
        torch.ops.primcache.softmax.masked, (scores, 0.5, mask, -1, None)
    )
    assert set(verdicts.values()) == {"SUCCESS"}


def test_a_program_exported_by_the_first_release_runs():
    """Never regenerate the file: users hold ones like it."""
    module = torch.export.load(
        Path(__file__).parents[1] / "data" / "exported_program_1.pt2"
    ).module()
    x = torch.randn(3, 4)
    with in_onednn(4):
        actual = module(x)
    torch.testing.assert_close(actual, ((x @ x.T).relu() * 0.5).softmax(0).log_softmax(-1))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_opcheck_with_a_number(name):
    arguments = (torch.randn(3, requires_grad=True), 2.5, None if name == "div" else 1)
    overload = getattr(torch.ops.primcache, name).Scalar
    verdicts = torch.library.opcheck(overload, arguments[: 2 if name == "mul" else 3])
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "product",
    [
        primcache.matmul,
        primcache.linear,
        lambda x, y, out: primcache.linear(x, y, residual=y.half(), out=out),
    ],
)
def test_autocast_leaves_an_exported_product_with_a_destination_alone(product):
    operands = torch.randn(8, 8), torch.randn(8, 8)
    expected = product(*operands, out=torch.empty(8, 8))
    program = _exported(lambda x, y, out: product(x, y, out=out), *operands, torch.empty(8, 8))
    with torch.autocast("cpu"), in_onednn():
        actual = program(*operands, torch.empty(8, 8))
    torch.testing.assert_close(actual, expected)
