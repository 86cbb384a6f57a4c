from collections import OrderedDict

import torch
from torch import nn

import primcache
from primcache import accuracy

NAME, SHOWN = "a\x1b[2J\nb", r"a\x1b[2J\nb"


def test_explain_shows_a_modules_name_and_class_as_text():
    layers = {NAME: nn.Linear(4, 4), "other": type(NAME, (nn.Module,), {})()}
    explanation = primcache.explain(primcache.optimize(nn.Sequential(OrderedDict(layers))))
    assert (explanation.count(SHOWN), explanation.count("\n")) == (2, 2)
    assert explanation.layers[0].name == NAME


def test_a_check_shows_a_modules_name_as_text():
    def doubled(model):
        model[0].register_forward_hook(lambda module, arguments, output: output * 2)
        return model

    model = nn.Sequential(OrderedDict({NAME: nn.Linear(4, 4)}))
    result = accuracy.check(model, (torch.randn(3, 4),), doubled, training=True)
    assert f"went wrong: {SHOWN}" in str(result)
    assert f"{SHOWN}.bias.grad  " in str(result)
    assert "\x1b" not in str(result)
