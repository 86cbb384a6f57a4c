"""The backend runs a decoder's layers in one native call, and leaves near misses alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import families
from support.comparison import assert_same_bits
from support.outcomes import ISAS, on_route
from support.small_models import assert_same
from torch import nn

import primcache
from primcache.models.backend import compile_graph

DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def operators_of(function, *inputs, compare=assert_same):
    """The operators that run when it is compiled. It must give eager's values and layout."""
    torch.compiler.reset()
    expected = function(*(each.clone() for each in inputs))
    with primcache.record() as recording:
        actual = torch.compile(function, backend="primcache", fullgraph=True)(*inputs)
    compare(actual, expected)
    assert torch.empty_like(actual).squeeze().stride() == expected.squeeze().stride()
    assert all(event.outcome != "fallback" for event in recording.events), recording.events
    return [event.op for event in recording.events]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected)


def normed(x, power=2, dim=-1, root=torch.rsqrt):
    return x * root(x.pow(power).mean(dim, keepdim=True) + 1e-3)


def written_meanwhile(x, w):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    x.mul_(2)
    return w * (x * factor)


NORMS = {
    "llama": lambda x, w: w * normed(x.float()).to(x.dtype),
    "gemma": lambda x, w: (normed(x.float()) * (1.0 + w.float())).type_as(x),
    "t5": lambda x, w: (
        w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-3)).to(w.dtype)
    ),
    "no weight": lambda x, _: normed(x.float(), dim=[2]).to(x.dtype),
}
NEAR_NORMS = {
    "fourth power": lambda x, w: w * normed(x, power=4),
    "other dimension": lambda x, w: w * normed(x, dim=1),
    "square root": lambda x, w: w * normed(x, root=torch.sqrt),
    "in 16 bits": lambda x, w: w * normed(x.bfloat16()),
    "in float64": lambda x, w: w * normed(x.double()),
    "sum": lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-3),
    "no keepdim": lambda x, w: x[0] * torch.rsqrt(x[0].pow(2).mean(-1) + 1e-3),
    "other tensor": lambda x, w: (x + 1) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3),
    "eps of each": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + w.abs()),
    "written meanwhile": written_meanwhile,
}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_spelled_out_norm_is_one_call(name, dtype):
    inputs = torch.randn(2, 5, 20, dtype=dtype), torch.randn(20, dtype=dtype)
    with primcache.record() as recording:
        assert operators_of(NORMS[name], *inputs, compare=assert_close) == ["model_rms_norm"]
    assert ("gemma" in recording.events[0].attributes) == (name == "gemma")


@pytest.mark.parametrize("name", NEAR_NORMS)
def test_what_is_nearly_a_norm_is_left_alone(name):
    inputs = torch.randn(2, 6, 6), torch.randn(6)
    assert operators_of(NEAR_NORMS[name], *inputs, compare=assert_same_bits) == []


@pytest.mark.parametrize(
    ("function", "steps"),
    [(lambda x, w: normed(x) * (2.0 + w), []), (lambda x, w: w[:, None] * normed(x), ["mul"])],
)
def test_what_is_nearly_a_weight_is_applied_afterwards(function, steps):
    inputs = torch.randn(2, 6, 6), torch.randn(6)
    assert operators_of(function, *inputs) == ["model_rms_norm", *steps]


def turned(x, cos, sin, swap=lambda low, high: (-high, low), cut=None):
    cut = cut or x.shape[-1] // 2
    return x * cos + torch.cat(swap(x[..., :cut], x[..., cut:]), dim=-1) * sin


def partly_turned(x, cos, sin):
    return torch.cat((turned(x[..., :6], cos[..., :6], sin[..., :6]), x[..., 6:]), dim=-1)


def heads_and_angles(width, dtype=torch.float32):
    heads = torch.randn(2, 5, 3, width, dtype=dtype).transpose(1, 2)
    heads[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    return heads, *torch.randn(2, 2, 1, 5, width, dtype=dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", [turned, partly_turned])
def test_a_rotary_embedding_is_one_call_with_eagers_bits(function, dtype):
    for isa in ISAS:
        with on_route(isa):
            inputs = heads_and_angles(38, dtype)
            assert operators_of(function, *inputs, compare=assert_equal) == ["rotary"]


NEAR_ROTARIES = {
    "other sign": lambda *all: turned(*all, swap=lambda low, high: (high, -low)),
    "no swap": lambda *all: turned(*all, swap=lambda low, high: (-low, high)),
    "uneven halves": lambda *all: turned(*all, cut=2),
    "interleaved": lambda x, c, s: x * c + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * s,
    "other tensor": lambda x, c, s: (x + 1) * c + torch.cat((-x[..., 4:], x[..., :4]), -1) * s,
    "difference": lambda x, c, s: x * c - torch.cat((-x[..., 4:], x[..., :4]), -1) * s,
    "one angle": lambda x, c, s: turned(x, c[..., :1], s[..., :1]),
    "wider angles": lambda x, c, s: turned(x.bfloat16(), c, s),
    "more angles": lambda x, c, s: turned(x[:1].contiguous(), c, s),
}


@pytest.mark.parametrize("name", NEAR_ROTARIES)
def test_what_is_nearly_a_rotary_embedding_is_left_alone(name):
    assert operators_of(NEAR_ROTARIES[name], *heads_and_angles(8), compare=assert_equal) == []


class Three(nn.Module):
    def __init__(self, function, width=20):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.function = function

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


@pytest.mark.parametrize("activation", [F.silu, F.gelu, nn.GELU("tanh")])
def test_a_gated_mlp_is_one_run(crossings, activation):
    model = Three(lambda gate, up, down, x: down(activation(gate(x)) * up(x)))
    for isa in ISAS:
        with on_route(isa):
            operators = operators_of(model, 3 * torch.randn(7, 20))
            assert operators == ["linear", "linear", "gate", "linear"]
    assert crossings == [4] * len(ISAS)


def test_a_gate_takes_the_halves_of_one_product(crossings):
    def function(both, down, _, x):
        gate, up = both(x).chunk(2, -1)
        return down(torch.cat((up * F.silu(gate), x[:, 10:]), -1))

    assert operators_of(Three(function), torch.randn(7, 20))[:2] == ["linear", "gate"]
    assert crossings[0] >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up, down, x: down(F.mish(gate(x)) * up(x)),
        lambda gate, up, down, x: down(F.silu(gate(x)) + up(x)),
        lambda gate, up, down, x: down(F.silu(gate(x)) * up(x[:1])),
        lambda gate, up, down, x: down((active := F.silu(gate(x))) * up(x)) - active,
    ],
)
def test_what_is_nearly_a_gate_is_left_alone(function):
    assert "gate" not in operators_of(Three(function), torch.randn(7, 20))


@pytest.mark.parametrize(("dim", "heads"), [(2, 2), (1, 4)], ids=["repeated", "tiled"])
def test_only_heads_that_are_repeated_in_a_row_are_shared(dim, heads):
    def attend(query, *others):
        key, value = (it.unsqueeze(dim).expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8) for it in others)
        return F.scaled_dot_product_attention(query, key, value)

    with primcache.record() as recording:
        operators_of(attend, torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 2, 5, 8))
    (event,) = recording.events
    assert f"key:float32:2x{heads}x5x8" in event.operands


@pytest.mark.parametrize(
    ("glue", "name"),
    [
        (lambda hidden, x: torch.cat((x[:, 1:], hidden), 1), "cat"),
        (lambda hidden, x: torch.cat((hidden, x), dim=0), "cat"),
        (lambda hidden, x: torch.cat((torch.tensor([]), hidden), -2), "cat"),
        (lambda hidden, x: hidden * x, "mul"),
        (lambda hidden, x: hidden + hidden, "add"),
        (lambda hidden, x: hidden.transpose(0, 1) * 0.3, "scale"),
        (lambda hidden, x: x - hidden, "sub"),
        (lambda hidden, x: x / hidden, "div"),
        (lambda hidden, x: 1 - hidden, "sub"),
        (lambda hidden, x: hidden + 0.5, "add"),
        (lambda hidden, x: hidden / x.shape[1], "div"),
    ],
)
def test_glue_joins_a_run_and_keeps_torchs_bits(compile_model, crossings, glue, name):
    compiled = compile_model(Three(lambda first, second, _, x: second(glue(first(x), x))))
    for length in (4, 7, 5):
        input = torch.randn(3, length, 20)
        with primcache.record() as recording:
            actual = compiled(input)
        assert [event.op for event in recording.events] == ["linear", name, "linear"]
        with torch.profiler.profile():  # which goes node by node
            assert_same_bits(compiled(input), actual)
    assert crossings == [3] * 3


def test_threads_that_each_bring_new_lengths_get_their_own_runs(compile_model, crossings):
    model = Three(lambda first, second, _, x, old: second(torch.cat((old, first(x)), 1)))
    serve = torch.no_grad()(compile_model(model))
    inputs = [(torch.randn(3, 2, 20), torch.randn(3, length, 20)) for length in range(4, 60)]
    serve(*inputs[0])
    with ThreadPoolExecutor(4) as pool:
        for actual, each in zip(pool.map(lambda it: serve(*it), inputs), inputs, strict=True):
            assert_same(actual, model(*each))
    assert crossings == [3] * (1 + len(inputs))


def update(first, second, _, x, cache, index):
    before = cache * 2.0
    cache.index_copy_(1, index, first(x))
    return second(cache) + before + cache * 3.0


def update_inputs(*indices):
    return torch.randn(3, len(indices), 20), torch.randn(3, 6, 20), torch.tensor(indices)


def test_a_static_cache_is_written_in_its_turn(crossings):
    model, (input, cache, index) = Three(update), update_inputs(4, 1)
    expected = cache.clone().index_copy_(1, index, model.layers[0](input))
    assert "index_copy" in operators_of(model, input, cache, index)
    assert_same(cache, expected)
    assert crossings == [3]


def test_a_static_cache_is_guarded_as_in_eager(compile_model, crossings):
    compiled, (input, cache, index) = compile_model(Three(update)), update_inputs(4, 1)
    shared, version, values = cache._lazy_clone(), cache._version, cache.clone()
    for wrong in (6, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(input, cache, torch.tensor([0, wrong]))
        assert_same_bits(cache, values)
    compiled(input, cache, index)
    assert cache._version > version
    assert_same_bits(shared, values)
    assert crossings == [3] * 3


def generate(model, batch, **options):
    options = {"return_dict_in_generate": True, "output_scores": True, **options}
    result = model.generate(**batch, do_sample=False, max_new_tokens=6, **options)
    return result.sequences, torch.cat(result.scores)


def assert_generates(model, batch, expected, **options):
    tokens, scores = generate(model, batch, **options)
    assert torch.equal(tokens, expected[0])
    assert_same(scores, expected[1])


def compile_forward(model):
    """Gives the list of the graphs that get compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return compile_graph(graph, inputs)

    model.forward = torch.compile(model.forward, backend=backend, dynamic=True)
    return graphs


@pytest.mark.parametrize(
    ("family", "cache", "calls"),
    [
        (families.llama, "dynamic", 15),
        (families.llama, "static", 15),
        pytest.param(families.qwen3, "dynamic", 17, marks=pytest.mark.heavy),
        pytest.param(families.gemma, "static", 15, marks=pytest.mark.heavy),
        pytest.param(families.phi, "dynamic", 13, marks=pytest.mark.heavy),
        *(
            pytest.param(*case, marks=[pytest.mark.heavy, pytest.mark.long])
            for case in (
                (families.mistral, "dynamic", 15),
                (families.qwen2, "dynamic", 15),
                (families.qwen3, "static", 17),
                (families.gemma, "dynamic", 15),
                (families.phi, "static", 13),
            )
        ),
    ],
)
def test_a_token_takes_one_run_and_builds_nothing(crossings, family, cache, calls):
    model = family()
    batch, options = families.batch_for(model), {"cache_implementation": cache}
    expected = generate(model, batch, **options)
    graphs = compile_forward(model)
    with primcache.record() as recording:
        assert_generates(model, batch, expected, **options)
    assert len(graphs) == 2
    assert len(crossings) == 6
    assert crossings[1:] == [families.LAYERS * calls + 2] * 5
    assert not any(event.outcome == "fallback" for event in recording.events)
    assert not any(event.create_ms for event in recording.events[-4 * crossings[-1] :])
    with primcache.override(strict=True):
        assert_generates(model, batch, expected, **options)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(it, marks=() if it in (families.llama, families.t5) else pytest.mark.long)
        for it in families.GENERATORS
    ],
)
def test_beam_search_finds_eagers_tokens(crossings, family):
    model = family()
    batch = families.batch_for(model)
    expected = generate(model, batch, num_beams=2)
    compile_forward(model)
    assert_generates(model, batch, expected, num_beams=2)
    assert crossings


@pytest.mark.parametrize("family", families.ENCODERS)
def test_an_encoders_layers_take_one_run(compile_model, crossings, family):
    model = family()
    batch = families.batch_for(model)
    assert_same(compile_model(model)(**batch)[0], model(**batch)[0])
    assert max(crossings) >= families.LAYERS * 7


@pytest.mark.heavy
def test_gradients_are_eagers(compile_model):
    model = families.llama()
    batch, weight = families.batch_for(model), model.model.layers[0].input_layernorm.weight
    with torch.enable_grad():
        losses = [each(**batch).logits.square().mean() for each in (compile_model(model), model)]
        assert_same(*(torch.autograd.grad(loss, weight)[0] for loss in losses))
