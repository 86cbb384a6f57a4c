"""The convolutions that take another way through oneDNN, to keep clear of its leaks."""

import pytest
import torch
from support import dense
from support.outcomes import in_onednn

import primcache
from primcache.core.dtypes import BFLOAT16, FLOAT32
from primcache.core.layout import Meta
from primcache.ops import fusion


@pytest.mark.parametrize("dtype", dense.DTYPES, ids=str)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(("outputs", "width"), [(32, 9), (20, 9), (32, 2049)])
def test_each_way_gives_torchs_answer(outputs, width, activation, packed, dtype):
    shapes = (1, 16, 3, width), (outputs, 16, 3, 3), (outputs,), (1, outputs, 3, width)
    image, weight, bias, residual = (torch.randn(shape, dtype=dtype) for shape in shapes)
    options = {"padding": 1, "activation": activation, "residual": residual}
    with in_onednn(), dense.poisoned_results():
        result = primcache.conv2d(image, dense.weight_for(packed, weight), bias, **options)
    dense.assert_product(result, "conv2d", image, weight, bias, length=16 * 9, **options)


@pytest.mark.parametrize("name", dense.ACTIVATIONS)
def test_sums_are_rounded_before_an_activation_only_if_that_changes_nothing(name):
    sums, activate = torch.linspace(-8, 8, 999), dense.ACTIVATIONS[name]
    commutes = torch.equal(activate(sums.bfloat16()), activate(sums).bfloat16())
    epilogue = fusion.epilogue(None, None, name)
    written = epilogue.sums_for(Meta.dense((999,), BFLOAT16))
    assert written.dtype == (BFLOAT16 if commutes else FLOAT32)
