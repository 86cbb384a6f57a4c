"""Small models for the accuracy checker, and candidates that spoil them."""

from torch import nn


def perceptron(dropout=0.0):
    layers = nn.Linear(16, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 32), nn.LayerNorm(32)
    return nn.Sequential(*layers)


class Computes(nn.Module):
    """A model that is one function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def unchanged(model):
    return model


def with_output(spoil, module=""):
    """A candidate that passes one module's output through `spoil`."""

    def candidate(model):
        model.get_submodule(module).register_forward_hook(lambda _, args, output: spoil(output))
        return model

    return candidate


def with_gradient(spoil, parameter):
    """A candidate that passes one parameter's gradient through `spoil`."""

    def candidate(model):
        model.get_parameter(parameter).register_hook(spoil)
        return model

    return candidate


def scaled(factor):
    return lambda tensor: tensor * factor


def broken_rules(result):
    return {failure.name: failure.rule for failure in result.failures}
