"""For tests of weights. They use public names and default settings only."""

import copy
from contextlib import contextmanager

import torch
from support.routes import has

import primcache


@torch.no_grad()
def randomised(model):
    """No bias stays zero and no norm the identity, which would hide a dropped operand."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.5)
    return model


def plain_copy(model):
    return primcache.restore(copy.deepcopy(model))


def packed_bytes(model):
    return sum(layer.nbytes for layer in primcache.explain(model).layers)


def _products(recording):
    events = [it for it in recording.events if it.op == "linear" or it.op.startswith("conv")]
    assert events, recording.events
    assert all(event.outcome != "fallback" for event in events), events
    return events


@contextmanager
def with_packed_weights(repacks=None, precision=None):
    """Asserts that each product of the block has a packed weight, and runs its default kernel."""
    with primcache.record() as recording:
        yield
    events = _products(recording)
    for event in events:
        assert ":packed" in event.operands, event
        is_float32 = not precision and "float16" not in event.operands
        if event.op == "linear" and is_float32 and has("AVX2"):
            assert event.impl == "primcache:product", event
    if repacks is not None:
        assert sum(bool(event.pack_reason) for event in events) in repacks, events


@contextmanager
def with_plain_weights():
    with primcache.record() as recording:
        yield
    assert not any(":packed" in event.operands for event in _products(recording))
