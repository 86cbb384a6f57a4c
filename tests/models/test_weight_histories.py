"""After any history of writes, reads, copies and freezing, a model gives a plain one's answer."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.small_models import assert_same
from support.weights import randomised, with_packed_weights
from torch import nn

import primcache


class Network(nn.Module):
    """The backend folds its batch norm and joins its projections."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16)
        self.projections = nn.ModuleList(nn.Linear(16, 32) for _ in range(3))
        self.head = nn.Linear(32, 12)

    def forward(self, image):
        rows = self.norm(self.convolution(image)).flatten(2).transpose(1, 2)
        heads = (layer(rows).view(1, 4, 2, 16).transpose(1, 2) for layer in self.projections)
        query, key, value = heads
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.head(mixed.transpose(1, 2).reshape(1, 4, 32))


def fused_step(tensor, delta):
    tensor.grad = -delta
    torch.optim.SGD([tensor], lr=1, fused=True).step()
    tensor.grad = None


def through_the_storage(tensor, delta):
    tensor.untyped_storage().copy_((tensor + delta).untyped_storage())


def through_numpy(tensor, delta):
    tensor.detach().numpy()[...] += delta.numpy()


def replace_data(tensor, delta):
    tensor.data = tensor + delta


WRITES = {
    "in place": lambda tensor, delta: tensor.add_(delta),
    "data": lambda tensor, delta: tensor.data.add_(delta),
    "out": lambda tensor, delta: torch.add(tensor, delta, out=tensor.data),
    "foreach": lambda tensor, delta: torch._foreach_add_([tensor.data], [delta]),
    "dlpack": lambda tensor, delta: torch.from_dlpack(tensor.detach()).add_(delta),
    "numpy": through_numpy,
    "storage": through_the_storage,
    "fused step": fused_step,
    "new data": replace_data,
}
READS = {
    "state_dict": lambda model: torch.save(model.state_dict(), io.BytesIO()),
    "numpy": lambda model: [each.detach().numpy().sum() for each in model.parameters()],
    "cast": lambda model: model.double().float(),
    "explain": primcache.explain,
    "refresh": primcache.refresh,
}
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model))}
VIEWS = {
    "numpy": lambda tensor: torch.from_numpy(tensor.detach().numpy()),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()),
}
NAMES = st.sampled_from([name for name in Network().state_dict() if "tracked" not in name])
PLACES = st.integers(0, 600)


def one_of(table):
    return st.sampled_from(list(table))


def tensor_of(model, name):
    return model.state_dict(keep_vars=True)[name]


def when_thawed(step):
    return precondition(lambda self: not self.is_frozen)(step)


class History(RuleBasedStateMachine):
    """`plain` never meets primcache, and takes each write that `model` does."""

    def __init__(self, accelerate):
        super().__init__()
        torch.manual_seed(0)
        self.plain, self.image = randomised(Network()).eval(), torch.randn(1, 4, 4, 4)
        self.accelerate, self.is_frozen = accelerate, False
        self.adopt(copy.deepcopy(self.plain))

    def adopt(self, model):
        self.model, self.views = model, {}
        self.fast = model if self.is_frozen else self.accelerate(model)

    def change_plain(self, name, place):
        """One element grows. Gives the difference."""
        tensor = tensor_of(self.plain, name)
        delta = torch.zeros_like(tensor)
        delta.view(-1)[place % delta.numel()] = 0.5
        tensor.add_(delta)
        return delta

    @when_thawed
    @rule(name=NAMES, place=PLACES, route=one_of(WRITES))
    def write(self, name, place, route):
        if route == "new data":
            self.views.pop(name, None)
        WRITES[route](tensor_of(self.model, name), self.change_plain(name, place))

    @when_thawed
    @rule(name=NAMES, place=PLACES, assign=st.booleans())
    def load(self, name, place, assign):
        self.change_plain(name, place)
        self.model.load_state_dict(copy.deepcopy(self.plain.state_dict()), assign=assign)
        if assign:
            self.views.clear()

    @when_thawed
    @rule(name=NAMES, place=PLACES, kind=one_of(VIEWS))
    def write_through_a_view_that_outlives_a_call(self, name, place, kind):
        if name not in self.views:
            self.views[name] = VIEWS[kind](tensor_of(self.model, name))
        self.fast(self.image)
        self.views[name].add_(self.change_plain(name, place))

    @rule()
    def drop_the_views(self):
        self.views.clear()

    @rule()
    def update_the_statistics(self):
        for each in (self.plain, self.model):
            each.norm.train()(torch.arange(64.0).view(1, 16, 2, 2) / 64)
            each.eval()

    @rule(kind=one_of(READS))
    def read(self, kind):
        if kind == "cast":
            self.views.clear()
        READS[kind](self.model)

    @rule(kind=one_of(COPIES))
    def go_on_with_a_copy(self, kind):
        original = self.model
        self.adopt(COPIES[kind](original))
        primcache.restore(original).head.weight.data.zero_()

    @when_thawed
    @rule()
    def freeze(self):
        self.is_frozen = True
        self.adopt(primcache.optimize(self.model, freeze=True))
        with pytest.raises(RuntimeError, match="restore"):
            self.model.head.weight.data.add_(1)

    @precondition(lambda self: self.is_frozen)
    @rule()
    def restore(self):
        self.is_frozen = False
        self.adopt(primcache.restore(self.model))

    @invariant()
    def gives_the_plain_models_answer(self):
        with nullcontext() if self.views else with_packed_weights():
            actual = self.fast(self.image)
        assert_same(actual, self.plain(self.image))


@pytest.mark.heavy
@torch.no_grad()
def test_any_history(accelerate):
    brief = settings(max_examples=settings().max_examples // 2, stateful_step_count=20)
    run_state_machine_as_test(lambda: History(accelerate), settings=brief)
