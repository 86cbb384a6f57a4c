"""What `explain`, the warning of `optimize` and an event's site tell of a model."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import primcache


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.up = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.act = nn.LayerNorm(16), nn.ReLU()
        self.drop, self.last = nn.Dropout(), nn.Softsign()

    def forward(self, x):
        x = self.norm(x)  # norm
        q, k, v = (it(x).view(2, -1, 2, 8).transpose(1, 2) for it in (self.q, self.k, self.v))
        x = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(2, -1, 16)
        x = self.up(x)  # up
        return self.last(self.act(self.drop(x)))


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 16), nn.Linear(16, 8, bias=False)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks[:99]:
            x = block(x)
        return self.head(x)  # head


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.GELU()

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()  # break
        return self.act(self.second(x))


TOKENS = torch.arange(6).view(2, 3)


def site_of(cls, comment):
    lines, first = inspect.getsourcelines(cls)
    (at,) = (at for at, line in enumerate(lines, first) if line.endswith(f"# {comment}\n"))
    return f"{__file__}:{at}"


def rows_of(model):
    return {layer.name: layer for layer in primcache.explain(model).layers}


def whole(model):
    return torch.compile(model, backend="primcache")


def method(model):
    model.forward = torch.compile(model.forward, backend="primcache")
    return model


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_a_deep_model_has_a_line_for_each_kind_and_a_row_for_each_layer():
    model = primcache.optimize(Model(30), exclude=["head"])
    model(TOKENS)
    text = primcache.explain(model)
    assert len(text.layers) == 3 + 30 * 8
    assert len(text.splitlines()) == 9
    assert text.splitlines()[1].split()[:4] == ["120", "Linear", "taken", "float32"]
    assert "(blocks.*.norm)" in text
    for twin in (copy.copy(text), copy.deepcopy(text), pickle.loads(pickle.dumps(text))):
        assert isinstance(twin, str)
        assert (twin, twin.layers) == (text, text.layers)


def test_many_kinds_still_fit_on_a_screen():
    model = nn.Sequential(*(type(f"Kind{n}", (nn.Module,), {})() for n in range(40)))
    lines = primcache.explain(model).splitlines()
    assert len(lines) == 17
    assert lines[-1] == "and 25 more, 0 taken: see .layers"


@pytest.mark.parametrize("compile", [whole, method])
def test_a_compiled_model_and_another_that_shares_its_graph(compile):
    first, second = compile(Model().eval()), compile(Model().eval())
    first(TOKENS)
    assert "no graph has run" in primcache.explain(second)
    assert not any(layer.taken for layer in rows_of(second).values())
    with torch.compiler.set_stance("fail_on_recompile"):
        second(TOKENS)
    text, rows = primcache.explain(second), rows_of(second)
    assert text == primcache.explain(first)
    expected = {
        "table": (False, "stays with torch"),
        "head": (True, ""),
        "unused": (False, "in no compiled graph"),
        "blocks.1.norm": (True, ""),
        "blocks.1.k": (True, ""),
        "blocks.1.up": (True, "fused with relu"),
        "blocks.1.act": (True, "fused into a neighbour"),
        "blocks.1.drop": (False, "dropped: it changes nothing"),
        "blocks.1.last": (False, "stays with torch"),
    }
    assert {name: (rows[name].taken, rows[name].reason) for name in expected} == expected
    assert rows["blocks.0.q"].nbytes == rows["blocks.0.v"].nbytes >= 16 * 16 * 4
    assert "compiled: 1 graph, 0 breaks" in text
    assert "2 attention" in text
    assert "with torch: 2 softsign, 1 embedding" in text

    weight = weakref.ref(next(first.parameters()).untyped_storage())
    del first
    torch.compiler.reset()
    gc.collect()
    assert weight() is None


def test_a_break_is_named_and_the_latest_graphs_count():
    model = Broken()
    whole(model)(torch.ones(2, 4))
    text = primcache.explain(model)
    assert text.startswith("3 taken, 0 left")
    assert "2 graphs, 1 break" in text
    assert f"break at {site_of(Broken, 'break')}: " in text
    with torch.enable_grad():
        whole(model)(torch.ones(2, 4))
    assert "2 graphs, 1 break" in primcache.explain(model)
    assert "needed gradients" in rows_of(model)["second"].reason
    assert "compiled" not in primcache.explain(Broken())


def test_a_folded_batch_norm_and_a_dtype_without_a_kernel():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.ReLU()).eval()
    whole(model)(torch.ones(1, 2, 4, 4))
    assert [layer.reason for layer in rows_of(model).values()] == [
        "fused with batch norm, relu",
        "folded into its convolution",
        "fused into a neighbour",
    ]
    wide = nn.Linear(2, 2).double()
    whole(wide)(torch.ones(1, 2).double())
    assert primcache.explain(wide).startswith("0 taken, 1 left")
    assert "float64" in primcache.explain(wide)


class SpelledOutNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def test_a_formula_stays_with_torch_on_the_route_of_onednn():
    model = whole(nn.Sequential(SpelledOutNorm()))
    model(torch.ones(2, 4))
    assert rows_of(model)["0"].taken
    with primcache.override(route="onednn"):
        assert not rows_of(model)["0"].taken
        assert "with torch: 1 model_rms_norm" in primcache.explain(model)


def test_a_frozen_model_that_is_compiled():
    model = primcache.optimize(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), freeze=True)
    whole(model)(torch.ones(2, 4))
    assert rows_of(model)["0"].reason == "fused with relu; frozen"


def test_another_backend_takes_over_an_optimised_model():
    model = torch.compile(primcache.optimize(nn.Sequential(nn.Linear(4, 4))), backend="eager")
    model(torch.ones(2, 4))
    assert primcache.explain(model).startswith("0 taken, 1 left, 0 bytes")


def test_autocast_shows_as_the_precision(accelerate):
    model = accelerate(nn.Sequential(nn.Linear(4, 4)))
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.ones(2, 4))
    layer = rows_of(model)["0"]
    assert (layer.taken, layer.precision, layer.reason) == (True, "bfloat16", "under autocast")
    assert "float32" not in primcache.explain(model)
    model(torch.ones(2, 4))
    layer = rows_of(model)["0"]
    assert (layer.precision, layer.reason) == (None, "also packed for autocast in bfloat16")


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()


@pytest.mark.parametrize(
    ("make", "exclude", "advice"),
    [
        (lambda: nn.Sequential(nn.RNN(2, 2), nn.RNN(2, 2)), [], "compile=True"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU()), ["0"], "exclude="),
        (lambda: nn.Linear(2, 2).double(), [], "in float32"),
        (encoder, ["self_attn"], "set_fastpath_enabled"),
    ],
)
def test_optimize_warns_once_if_it_takes_nothing(make, exclude, advice):
    with pytest.warns(UserWarning, match=f"took no layer.*{advice}") as caught:
        primcache.optimize(make(), exclude=exclude)
    assert [warning.filename for warning in caught] == [__file__]


def test_optimize_is_silent_once_its_advice_is_followed():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert rows_of(primcache.optimize(encoder(), exclude="self_attn"))["linear1"].taken
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("is_autocast", [False, True], ids=["runs", "node by node"])
def test_a_compiled_call_has_the_site_of_the_models_line(is_autocast):
    model = whole(Model(1).eval())
    with torch.autocast("cpu", enabled=is_autocast), primcache.record() as recording:
        model(TOKENS)
    sites = [event.site for event in recording.events if event.op in ("layer_norm", "linear")]
    assert all(event.site.startswith(__file__) for event in recording.events)
    assert [sites[0], *sites[4:]] == [
        site_of(Block, "norm"),
        site_of(Block, "up"),
        site_of(Model, "head"),
    ]


@torch.no_grad()
def test_a_layer_that_only_an_earlier_graph_ran_is_taken(compile_model):
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.unused = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, input, cache=None):
            return self.query(input) * (self.key(input) if cache is None else cache)

    compiled, input = compile_model(Caching()), torch.randn(3, 16)
    compiled(input, compiled(input))
    explanation = primcache.explain(compiled)
    assert [layer.taken for layer in explanation.layers] == [True, True, False]
    assert "compiled: 1 graph, 0 breaks\n  in primcache: 1 linear\n" in explanation
