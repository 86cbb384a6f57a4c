"""Whatever a file holds, `load_model` gives the saved model or a `ValueError`."""

import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.stored import TOKENS, Mixed, frozen, joined, split
from torch import nn

import primcache
from primcache.models.storing import stored_file

VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 2**31, 2**63, 2**70, 0.5, "", "\x1b", "I32", "BF16", "bfloat16", "int64"]
) | st.sampled_from(["panels", "transposed panels", "head.bias", [], [0], [1, 0], [[]], {}])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "model.safetensors"
    torch.manual_seed(0)
    model = frozen(precision="int8")
    primcache.save_model(model, path)
    with torch.no_grad():
        return path, model(TOKENS)


@torch.no_grad()
def outcome(path):
    """The loaded model's result, or the message of a refusal that has changed nothing."""
    model = Mixed()

    def state():
        tensors = *model.parameters(), *model.buffers()
        kinds = [(type(each), each.training) for each in model.modules()]
        return kinds, [(id(each), type(each)) for each in tensors], [*model.state_dict()], tensors

    before = state()
    try:
        primcache.load_model(model, path)
    except ValueError as error:
        message = str(error)
    else:
        return model(TOKENS)
    assert state()[:3] == before[:3]
    assert message.isprintable()
    return message


def outcome_of(content, beside):
    path = beside.with_name("altered")
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return outcome(path)


def alter(tree, data):
    """Replaces or removes one value, at any depth."""
    key = data.draw(st.sampled_from([*tree] if isinstance(tree, dict) else range(len(tree))))
    if isinstance(tree[key], dict | list) and tree[key] and data.draw(st.integers(0, 5)):
        alter(tree[key], data)
    elif data.draw(st.integers(0, 4)):
        tree[key] = copy.deepcopy(data.draw(VALUES))
    else:
        del tree[key]


@given(st.data())
def test_a_truncated_or_lengthened_file_is_refused(saved, data):
    content = saved[0].read_bytes()
    length = data.draw(st.integers(0, len(content) + 9).filter(lambda it: it != len(content)))
    assert "expected a whole safetensors" in outcome_of((content + bytes(9))[:length], saved[0])


@given(st.data())
def test_a_flipped_bit_is_refused(saved, data):
    content = bytearray(saved[0].read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert "expected" in outcome_of(content, saved[0])


@given(st.data())
def test_an_altered_header_is_refused_or_means_the_same(saved, data):
    header, body = split(saved[0].read_bytes())
    alter(header, data)
    result = outcome_of(joined(header, body), saved[0])
    assert isinstance(result, str) or torch.equal(result, saved[1])


@given(st.data())
def test_right_checksums_let_no_other_size_through(saved, data):
    description, tensors = stored_file.read(saved[0])
    name = data.draw(st.sampled_from([None, *tensors]) | st.none())
    if name:
        length = data.draw(st.sampled_from([0, 1, 63, 64, 1 << 16]))
        tensors[name] = torch.zeros(length, dtype=tensors[name].dtype)
    else:
        alter(description, data)
    stored_file.write(saved[0].with_name("rewritten"), description, tensors)
    result = outcome(saved[0].with_name("rewritten"))
    assert isinstance(result, str) or (not name and result.shape == saved[1].shape)


def test_swapped_tensors_of_one_size_are_refused(saved):
    header, body = split(saved[0].read_bytes())
    header["norm.bias"], header["norm.weight"] = header["norm.weight"], header["norm.bias"]
    assert "damaged: expected the checksum" in outcome_of(joined(header, body), saved[0])


@pytest.mark.parametrize("shift", [1, 4, 8])
def test_data_that_a_tool_has_moved_reaches_kernels_aligned(saved, shift):
    content, moved = saved[0].read_bytes(), saved[0].with_name(f"moved by {shift}")
    size = int.from_bytes(content[:8], "little")
    header, body = content[8 : 8 + size] + b" " * shift, content[8 + size :]
    moved.write_bytes(len(header).to_bytes(8, "little") + header + body)
    assert {it.const_data_ptr() % 64 for it in stored_file.read(moved)[1].values()} == {0}
    assert torch.equal(outcome(moved), saved[1])


class Unwritable(dict):
    def update(self, *_):
        raise TypeError("as the configuration of one of diffusers' models")


@torch.no_grad()
def test_a_late_refusal_leaves_a_recurrent_model_its_weights(tmp_path):
    primcache.save_model(primcache.optimize(nn.LSTM(4, 4), freeze=True), tmp_path / "lstm")
    description, tensors = stored_file.read(tmp_path / "lstm")
    description["options"]["skip_padding"] = True
    stored_file.write(tmp_path / "lstm", description, tensors)
    model, input = nn.LSTM(4, 4), torch.randn(3, 4)
    model.settings, expected = Unwritable(layers=1), model(input)[0]
    with pytest.raises(ValueError, match="skip_padding"):
        primcache.load_model(model, tmp_path / "lstm")
    assert torch.equal(model(input)[0], expected)
    assert model.settings == {"layers": 1}


def test_a_later_format_and_a_foreign_file_are_named(saved):
    header, body = split(saved[0].read_bytes())
    header["__metadata__"]["primcache_format_version"] = "2"
    assert "format 1, got format 2: upgrade" in outcome_of(joined(header, body), saved[0])
    checkpoint = safetensors.torch.save({"weight": torch.ones(2)})
    assert "expected a file from primcache.save_model" in outcome_of(checkpoint, saved[0])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"skip_padding": True}, "skip_padding: expected a transformers model"),
        ({"exclude": ["head"]}, "which freezing has rounded"),
        ({"precision": "bfloat16"}, "bytes for a packed weight of shape"),
        ({"sparsity": True}, "got sparsity=True"),
    ],
)
def test_options_that_cannot_hold_are_refused(saved, option, message):
    description, tensors = stored_file.read(saved[0])
    description["options"] |= option
    stored_file.write(saved[0].with_name("rewritten"), description, tensors)
    assert message in outcome(saved[0].with_name("rewritten"))
