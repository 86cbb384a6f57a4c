"""optimize(compile=True) on plain modules: what is shared, what is noticed, and what is left."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.comparison import assert_same_bits
from support.small_models import assert_same
from torch import nn

import primcache
from primcache.models import backend
from primcache.models.capture import traces
from primcache.models.optimization import options_of

STEPS = 3
"""Of a block: its norm, and two products that take in the activation and the residual."""


class Block(nn.Module):
    def __init__(self, scale=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 40), nn.Linear(40, 16)
        self.scale = scale
        nn.init.normal_(self.norm.weight)

    def forward(self, input):
        hidden = self.norm(input)
        hidden = hidden if self.scale is None else hidden * self.scale
        return input + self.down(F.relu(self.up(hidden)))


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks or [Block(), Block(), Block()])

    def forward(self, input):
        for block in self.blocks:
            input = block(input)
        return input


class Moody(Block):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, input):
        return self.inner(input) if input.sum() > 0 else super().forward(input)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def compiled_and_plain(*blocks, **options):
    plain = Stack(*blocks).eval()
    return primcache.optimize(copy.deepcopy(plain), compile=True, **options), plain


def traces_of(model):
    return sum(traces.blocks[it].made for it in model.modules() if it in traces.blocks)


def test_identical_blocks_share_a_trace_at_every_size(crossings):
    model, plain = compiled_and_plain()
    for shape in (4, 4), (3, 9), (16, 16), (40, 2):
        input = torch.randn(*shape, 16)
        assert_same(model(input), plain(input))
    assert traces_of(model) == 1
    assert crossings == [STEPS] * 12
    assert "1 graph" in primcache.explain(model)


def test_blocks_that_only_look_alike_do_not_share():
    model, plain = compiled_and_plain(Block(0.5), Block(0.25), Block(0.5), Block())
    input = torch.randn(4, 5, 16)
    assert_same(model(input), plain(input))
    assert traces_of(model) == 3


def test_a_new_length_runs_no_more_python_than_a_repeat():
    model, _ = compiled_and_plain()
    for length in range(2, 40):
        model(torch.randn(2, length, 16))
    ours = str(Path(primcache.__file__).parent)

    def functions_called(length):
        called, input = [], torch.randn(2, length, 16)
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        try:
            model(input)
        finally:
            sys.setprofile(None)
        return [code.co_name for code in called if code.co_filename.startswith(ours)]

    new = functions_called(77)
    for _ in range(3):
        repeat = functions_called(77)
    assert "program" in new
    assert new == repeat


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.up.weight.mul_(2),
        lambda block: block.down.bias.data.add_(1),
        lambda block: setattr(block, "scale", 3.0),
        lambda block: setattr(block.norm, "eps", 0.5),
        lambda block: setattr(block, "norm", nn.Tanh()),
        lambda block: setattr(block.up, "bias", None),
        lambda block: setattr(block.up, "forward", lambda input: input.repeat(1, 1, 3)[..., :40]),
        lambda block: block.up.register_forward_hook(lambda _, __, result: -result),
        lambda block: block.register_forward_pre_hook(lambda _, given: given[0] + 1),
    ],
)
def test_the_next_call_honours_a_change(crossings, change):
    (model, plain), input = compiled_and_plain(), torch.randn(4, 5, 16)
    before = model(input)
    assert crossings == [STEPS] * 3
    for each in (model, plain):
        change(each.blocks[1])
    assert_same(model(input), plain(input))
    assert not torch.allclose(before, plain(input))


def test_the_next_call_honours_a_mode_and_a_patched_class(crossings, monkeypatch):
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Dropout(1.0), nn.Linear(16, 16)) for _ in "ab"]
    (model, plain), input = compiled_and_plain(*blocks), torch.randn(4, 16)
    assert_same(model(input), plain(input))
    assert_same(model.train()(input), plain.train()(input))
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, input: input * 2)
    assert_same(model(input), plain(input))
    assert len(crossings) >= 3 * 2


def test_the_next_call_honours_a_patched_helper_and_a_hook_on_all_modules(crossings, monkeypatch):
    class Helped(Block):
        def helper(self, input):
            return input * 2

        def forward(self, input):
            return self.down(self.helper(self.up(input)))

    (model, plain), input = compiled_and_plain(Helped()), torch.randn(4, 16)
    model(input)
    monkeypatch.setattr(Helped, "helper", lambda self, input: input * 3)
    assert_same(model(input), plain(input))
    assert len(crossings) == 2
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: result + 1):
        assert_same(model(input), plain(input))


def test_attention_takes_its_default_scale_from_each_width(crossings):
    class Attends(nn.Module):
        def forward(self, input):
            return F.scaled_dot_product_attention(input, input, input)

    model = primcache.optimize(Attends(), compile=True)
    for width in (4, 64):
        input = torch.randn(2, 3, 5, width)
        assert_same(model(input), Attends()(input))
    assert (crossings, traces_of(model)) == ([1, 1], 1)


def test_images_of_any_size_share_a_trace(crossings):
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    model = primcache.optimize(copy.deepcopy(plain), compile=True)
    for side in (9, 200, 60):
        input = torch.randn(1, 3, side, side + 1)
        assert_same(model(input), plain(input))
    assert (crossings, traces_of(model)) == ([2] * 3, 1)


def test_a_trace_leaves_parameters_classes_and_random_numbers_alone(crossings, monkeypatch):
    registered, drawn, lower = [], [], backend.lower

    class Registered(Block):
        def __init_subclass__(cls):
            registered.append(cls)

    def drawing(*graph):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 1).result())
        return lower(*graph)

    monkeypatch.setattr(backend, "lower", drawing)
    model, _ = compiled_and_plain(Registered())
    model(torch.ones(4, 16))
    assert crossings == [STEPS]
    assert not registered
    assert drawn[0] != torch.rand(1)
    torch.utils.swap_tensors(model.blocks[0].up.weight, nn.Parameter(torch.ones(40, 16)))


def test_explain_tells_what_the_last_call_ran(crossings):
    (model, plain), input = compiled_and_plain(), torch.randn(4, 5, 16)
    assert "compiles at its first call" in primcache.explain(model)
    model(input)
    with torch.enable_grad():
        model(input).sum().backward()
        plain(input).sum().backward()
    assert_same(model.blocks[0].up.weight.grad, plain.blocks[0].up.weight.grad)
    assert len(crossings) == 3
    told = primcache.explain(model)
    assert "not captured: blocks.0 and 2 more: the call needed gradients" in told
    assert "fused" not in told
    model(input)
    told = primcache.explain(model)
    assert "not captured" not in told
    assert "fused with relu" in told


def test_the_parts_of_an_untraceable_block_are_captured(crossings):
    (model, plain), input = compiled_and_plain(Moody(), Moody()), torch.rand(4, 5, 16) + 9
    for each in (input, -input, input):
        assert_same(model(each), plain(each))
    assert crossings == [STEPS] * 4
    line = Moody.forward.__code__.co_firstlineno + 1
    assert f"Dynamo can't trace it at {__file__}:{line}" in primcache.explain(model)


def test_bad_input_raises_eagers_error_and_spoils_nothing(crossings):
    model, plain = compiled_and_plain()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(4, 5, 7))
    input = torch.randn(4, 5, 16)
    assert_same(model(input), plain(input))
    assert crossings == [STEPS] * 3


def test_a_guard_that_always_fails_ends_the_tracing(monkeypatch):
    monkeypatch.setattr(traces, "MOST_TRACES", 2)
    (model, _), input = (
        compiled_and_plain(Block(), Block(), precision="int8"),
        torch.randn(4, 16),
    )
    for scale in (0.1, 0.2, 0.3):
        model.blocks[0].scale = model.blocks[1].scale = scale
        with primcache.record() as recording:
            model(input)
        assert {it.impl for it in recording.events if it.op == "linear"} == {"primcache:int8"}
    assert traces_of(model) == 2
    assert "the guards of its 2 traces all failed" in primcache.explain(model)


@pytest.mark.parametrize("options", [{}, {"precision": "int8", "freeze": True}], ids=str)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_compiled_and_has_its_own_weights(crossings, duplicate, options):
    (model, plain), input = compiled_and_plain(**options), torch.randn(4, 5, 16)
    expected, twin = model(input), duplicate(model)
    assert_same_bits(twin(input), expected)
    twin.blocks[2].down.bias += 1
    assert_same(twin(input), expected + 1)
    assert_same_bits(model(input), expected)
    assert crossings == [STEPS] * 12
    assert traces_of(twin) == 0
    assert options_of(twin) == options_of(model)
    assert twin.state_dict().keys() == plain.state_dict().keys()
    assert isinstance(twin.blocks[0], Block)


def test_a_stored_model_of_format_3_opens(crossings):
    stored = Path(__file__).parents[1] / "data" / "optimized_model_format_3.pt"
    model, input = torch.load(stored, weights_only=False), torch.randn(3, 4)
    assert_same(model(input), primcache.restore(model)(input))
    assert crossings == [2]


def test_the_latest_options_hold_and_restore_undoes_all(crossings):
    (model, plain), input = compiled_and_plain(exclude=["blocks.1.up"]), torch.randn(4, 5, 16)
    with primcache.record() as recording:
        assert_same(model(input), plain(input))
    assert [event.op for event in recording.events].count("linear") == 5
    assert crossings == [STEPS] * 2
    assert options_of(model)["compile"]
    primcache.optimize(model)(input)
    assert not options_of(model)["compile"]
    primcache.restore(primcache.optimize(model, compile=True))
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    assert_same_bits(model(input), plain(input))
    assert len(crossings) == 2


def test_threads_share_one_trace(crossings):
    model, plain = compiled_and_plain()
    inputs = [torch.randn(2, length, 16) for length in range(2, 50)]
    with ThreadPoolExecutor(4) as pool:
        for actual, input in zip(pool.map(torch.no_grad()(model), inputs), inputs, strict=True):
            assert_same(actual, plain(input))
    assert traces_of(model) == 1
    assert crossings == [STEPS] * 3 * len(inputs)


def test_a_trace_keeps_no_model_alive(crossings):
    model, _ = compiled_and_plain()
    model(torch.randn(4, 5, 16))
    assert crossings
    block = model.blocks[0]
    watched = [weakref.ref(block), weakref.ref(block.up.weight.untyped_storage())]
    del model, block
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_other_tracers_see_the_model_itself(compile_model):
    (model, plain), input = compiled_and_plain(), torch.randn(4, 5, 16)
    model(input)
    exported = torch.export.export(model, (input,))
    assert "primcache" not in str(exported.graph)
    for each in (exported.module(), compile_model(model)):
        assert_same(each(input), plain(input))


def test_the_backend_goes_past_dynamos_limit_of_eight_graphs(crossings):
    model = Block().eval()
    compiled = torch.compile(model, backend="primcache", dynamic=False)
    for rows in range(1, 11):
        compiled(torch.randn(rows, 16))
    assert crossings == [STEPS] * 10
