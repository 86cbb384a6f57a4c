"""nn.LSTM and nn.GRU, under `optimize` and the backend."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.outcomes import ISAS, on_route
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import primcache
from primcache.ops.recurrent import RECURRENCE, interleaved
from primcache.pytorch.dispatch import call

KINDS = nn.LSTM, nn.GRU


def twins(kind, *sizes, optimizing=None, **options):
    plain = kind(*sizes, **options).eval()
    return plain, primcache.optimize(copy.deepcopy(plain), **optimizing or {})


def tensors_in(result):
    output, states = result
    outputs = (
        [it for it in output if it is not None] if type(output) is PackedSequence else [output]
    )
    return [*outputs, *(states if isinstance(states, tuple) else [states])]


def assert_alike(result, expected):
    assert [type(part) for part in result] == [type(part) for part in expected]
    torch.testing.assert_close(tensors_in(result), tensors_in(expected), equal_nan=True)


def recurrences(recording):
    return [event for event in recording.events if event.op == "recurrence"]


def assert_ours_and_alike(plain, model, *arguments, layers=None, **named):
    with torch.no_grad():
        with primcache.record() as recording:
            result = model(*arguments, **named)
        expected = plain(*arguments, **named)
    ran = [event.impl for event in recurrences(recording)]
    assert ran == ["primcache:recurrence"] * (layers or plain.num_layers)
    assert_alike(result, expected)
    return recording, result, expected


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.sampled_from([1, 5, 16, 40, 130]),
    st.fixed_dictionaries(
        {"num_layers": st.integers(1, 3)}
        | dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    st.sampled_from(["batched", "unbatched", "packed", "packed and sorted"]),
    st.lists(st.integers(1, 7), min_size=1, max_size=14),
    st.booleans(),
    st.sampled_from(ISAS),
)
def test_a_module_gives_eagers_result(kind, hidden, options, form, lengths, has_states, isa):
    plain, model = twins(kind, 7, hidden, **options)
    batch = () if form == "unbatched" else (len(lengths),)
    if form.startswith("packed"):
        lengths = lengths if form == "packed" else sorted(lengths, reverse=True)
        input = pack_sequence([torch.randn(n, 7) for n in lengths], form != "packed")
    else:
        input = torch.randn(*(*batch, lengths[0])[:: 1 if options["batch_first"] else -1], 7)
    states = torch.randn(2, options["num_layers"] * (1 + options["bidirectional"]), *batch, hidden)
    before = states.clone()
    hx = (tuple(states) if kind is nn.LSTM else states[0]) if has_states else None
    with on_route(isa):
        _, result, expected = assert_ours_and_alike(plain, model, input, hx=hx)
    assert torch.equal(states, before)
    for ours, eagers in zip(tensors_in(result), tensors_in(expected), strict=True):
        assert ours.is_contiguous() == eagers.is_contiguous()


@pytest.mark.parametrize("kind", KINDS)
def test_a_wide_layer_has_the_same_bits_on_any_threads(kind):
    plain, model = twins(kind, 4, 400, bidirectional=True)
    input, before, results = torch.randn(5, 8, 4), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(assert_ours_and_alike(plain, model, input)[1][0])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("kinds", [1, 2])
def test_the_operators_reference_agrees_with_its_kernel(kinds):
    gates = (kinds + 2) * 20
    weight = interleaved(torch.randn(2, gates, 20) / 4, torch.randn(2, gates))
    input, rest = torch.randn(6, 2 * gates), (torch.randn(kinds, 2, 3, 20), torch.tensor([3, 2, 1]))
    with primcache.override(strict=True):
        result = call(RECURRENCE, (input, primcache.pack(weight), *rest))
    torch.testing.assert_close(result, RECURRENCE.reference(input, weight, *rest))


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_own_sequence(kind):
    input = torch.randn(4, 3, 5)
    input[2, 1, 0] = torch.nan
    assert_ours_and_alike(*twins(kind, 5, 20, bidirectional=True), input)


def test_weights_are_packed_once_and_never_stale():
    plain, model = twins(nn.LSTM, 5, 20, 2, bidirectional=True)
    assert_ours_and_alike(plain, model, torch.randn(4, 3, 5))
    recording, *_ = assert_ours_and_alike(plain, model, torch.randn(9, 2, 5))
    assert not any(event.pack_reason for event in recording.events)
    for ours, eagers in zip(model.parameters(), plain.parameters(), strict=True):
        ours.data.mul_(-2)
        eagers.data.mul_(-2)
        assert_ours_and_alike(plain, model, torch.randn(4, 3, 5))


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"precision": "bfloat16", "freeze": True}]
)
def test_precision_and_freezing_leave_the_weights_as_they_are(options):
    plain, model = twins(nn.GRU, 5, 20, optimizing=options)
    assert_ours_and_alike(plain, pickle.loads(pickle.dumps(model)), torch.randn(4, 3, 5))
    assert type(primcache.restore(model)) is nn.GRU


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"proj_size": 3}, nn.Module.eval, "unimplemented"),
        ({"dropout": 1.0}, nn.Module.train, "unimplemented"),
        ({}, nn.Module.double, "dtype"),
    ],
)
def test_what_stays_with_torch_is_counted(options, change, reason):
    plain, model = map(change, twins(nn.LSTM, 5, 8, 2, **options))
    input = torch.randn(4, 3, 5, dtype=plain.weight_hh_l0.dtype)
    with torch.no_grad(), primcache.record() as recording:
        assert_alike(model(input), plain(input))
    assert [(it.outcome, it.reason) for it in recording.events] == [("fallback", reason)]


def test_gradients_are_torchs():
    models, input = twins(nn.GRU, 5, 8), torch.randn(4, 3, 5)
    with torch.enable_grad(), primcache.record() as recording:
        for model in models:
            model(input)[0].sum().backward()
    assert [event.reason for event in recording.events] == ["autograd"]
    assert torch.equal(*(model.weight_hh_l0.grad for model in models))


def test_a_wrong_input_gets_torchs_error():
    _, model = twins(nn.LSTM, 5, 8)
    with torch.no_grad(), pytest.raises(RuntimeError, match="Expected 5, got 6"):
        model(torch.randn(4, 3, 6))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 8), nn.Linear(8, 3)

    def forward(self, input):
        output, states = self.lstm(input * 2)
        return self.head(output), states


@pytest.mark.heavy
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_compiled_model_runs_our_recurrence(is_traced):
    plain = Tagger().eval()
    model = copy.deepcopy(plain) if is_traced else primcache.optimize(copy.deepcopy(plain))
    with torch._dynamo.config.patch(allow_rnn=is_traced):
        compiled = torch.compile(model, backend="primcache", fullgraph=is_traced)
        for length in (4, 6):
            assert_ours_and_alike(plain, compiled, torch.randn(length, 2, 5), layers=1)


@pytest.mark.heavy
def test_so_does_one_that_optimize_compiles():
    plain = Tagger().eval()
    model = primcache.optimize(copy.deepcopy(plain), compile=True)
    for length in (4, 6):
        assert_ours_and_alike(plain, model, torch.randn(length, 2, 5), layers=1)
