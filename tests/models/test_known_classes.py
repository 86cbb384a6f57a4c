"""`optimize` takes only what is known to compute the same, and only for as long as it does."""

import copy
import functools
import importlib
import inspect
import pickle
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from support.routes import on_default_kernels
from support.small_models import assert_same
from torch import nn
from torch.ao import quantization
from transformers import activations

import primcache
from primcache.models import modules
from primcache.models.layers import FORWARDS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

KNOWN = tuple(pkgutil.resolve_name(name) for name in FORWARDS if name.startswith("torch."))
NAMES = {cls.__name__ for cls in KNOWN}


def descendants(cls):
    return {cls}.union(*map(descendants, cls.__subclasses__()))


@functools.cache
def torchs_classes():
    """Each that has a known name, or derives from a known class."""
    for package in (torch.nn, torch.ao.nn):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ".attention" not in found.name:
                importlib.import_module(found.name)
    return [
        cls
        for cls in descendants(nn.Module)
        if getattr(inspect.getmodule(cls), cls.__name__, None) is cls
        and cls.__module__.startswith("torch.")
        and (cls.__name__ in NAMES or issubclass(cls, KNOWN))
    ]


def bare(cls):
    """Their constructors all differ, and `optimize` goes by the class."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    if issubclass(cls, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        is_layer = issubclass(cls, nn.TransformerEncoderLayer)
        vars(module).update(
            vars((nn.TransformerEncoderLayer if is_layer else nn.MultiheadAttention)(4, 2))
        )
    return module


def test_of_all_torchs_classes_only_the_plain_ones_are_taken():
    taken, left = set(), set()
    for cls in torchs_classes():
        module = primcache.optimize(bare(cls))
        (left if type(module) is cls else taken).add(cls)
        if cls in left:
            row = primcache.explain(module).splitlines()[1]
            assert " left " in row
            assert f"{cls.__module__}.{cls.__name__}" in row or "lazy" in row, row
    heirs = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    heirs += nn.UpsamplingBilinear2d, nn.UpsamplingNearest2d
    assert taken == {*KNOWN, *heirs, nn.modules.linear.NonDynamicallyQuantizableLinear}
    assert sum(cls.__name__ in NAMES for cls in left) > 20


def small_network():
    layers = nn.Conv2d(3, 8, 3), nn.ELU(), nn.Flatten(), nn.Linear(32, 64), nn.LayerNorm(64)
    return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())


def dynamic(_):
    return quantization.quantize_dynamic(small_network())


def static(input):
    model = small_network().eval()
    model.qconfig = quantization.get_default_qconfig()
    model = quantization.prepare(model)
    model(input)
    return quantization.convert(model)


def aware(input):
    model = small_network()
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    model(input)
    return model.apply(quantization.disable_observer)


@pytest.mark.parametrize(
    ("quantise", "left", "calls"), [(dynamic, "4", 3), (static, "1245", 0), (aware, "14", 2)]
)
def test_quantised_layers_are_left_and_explained(quantise, left, calls):
    input = torch.randn(2, 3, 4, 4)
    model = quantise(input)
    with torch.no_grad():
        expected = model(input)
        primcache.optimize(model)
        with on_default_kernels(calls):
            assert_same(model(input), expected)
    rows = {layer.name: layer for layer in primcache.explain(model).layers}
    for name in left:
        assert not rows[name].taken
        assert "its class, torch.ao.nn." in rows[name].reason


def test_a_stored_layer_that_was_taken_by_its_name_opens_as_it_was_before():
    layer = aware(torch.randn(2, 3, 4, 4))[4]
    opened = modules._unpickle(1, type(layer))
    opened.__setstate__(vars(layer))
    assert type(opened) is type(layer)
    input = torch.randn(2, 32)
    assert torch.equal(opened(input), layer(input))


def test_an_unknown_keyword_is_refused():
    layer, input = primcache.optimize(nn.Linear(4, 4)), torch.randn(2, 4)
    for arguments, keywords in [((), {"banana": input}), ((input,), {"input": input}), ((), {})]:
        with pytest.raises(TypeError, match="forward"):
            layer(*arguments, **keywords)


def test_the_input_may_go_by_its_own_name():
    from transformers.pytorch_utils import Conv1D

    layer, input = primcache.optimize(Conv1D(4, 4)), torch.randn(2, 4)
    with on_default_kernels(1):
        layer(x=input)
    with pytest.raises(TypeError, match="input"):
        layer(input=input)


class Renamed(nn.Conv2d):
    pass


def negated(function):
    return functools.wraps(function)(lambda *arguments: -function(*arguments))


@pytest.mark.parametrize("is_taken_first", [False, True])
@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
@pytest.mark.parametrize("owner", [None, Renamed, nn.Conv2d], ids=["instance", "class", "base"])
def test_a_patch_is_used_for_as_long_as_it_lasts(owner, method, is_taken_first, monkeypatch):
    layer, input = Renamed(3, 4, 3), torch.randn(1, 3, 5, 5)
    expected = layer(input)
    if is_taken_first:
        primcache.optimize(layer)
    stored = pickle.dumps(layer)
    owner, plain = owner or layer, primcache.restore(copy.deepcopy(layer))
    with monkeypatch.context() as patch:
        if owner is layer:
            patch.setitem(vars(layer), method, negated(getattr(plain, method)))
        else:
            patch.setattr(owner, method, negated(getattr(owner, method)))
        with on_default_kernels(0):
            assert torch.equal(primcache.optimize(layer)(input), -expected)
            assert owner is layer or torch.equal(pickle.loads(stored)(input), -expected)
        assert primcache.explain(layer).startswith("0 taken, 1 left")
    with on_default_kernels(1):
        assert_same(primcache.optimize(layer)(input), expected)


def test_a_forward_borrowed_from_a_neighbour_is_no_known_one(monkeypatch):
    monkeypatch.setattr(nn.Mish, "forward", nn.Tanh.forward)
    assert type(primcache.optimize(nn.Mish())) is nn.Mish


@pytest.mark.parametrize(
    "make",
    [
        activations.GELUActivation,
        activations.GELUTanh,
        activations.MishActivation,
        lambda: activations.GELUActivation(True),
        lambda: activations.GELUTanh(True),
    ],
)
@pytest.mark.parametrize("act", [F.relu, nn.ReLU(), functools.partial(F.relu)])
def test_a_replaced_act_of_transformers_is_used(make, act):
    module, input = copy.deepcopy(primcache.optimize(make())), torch.randn(4, 6)
    with on_default_kernels(1):
        assert_same(module(input), make()(input))
    module.act = act
    assert torch.equal(module(input), input.relu())
    assert "has been replaced" in primcache.explain(module)
