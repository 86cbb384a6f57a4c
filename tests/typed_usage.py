"""What a user's type checker must conclude. mypy checks this file, and nothing runs it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import assert_type

import primcache


class Producer:
    def __dlpack__(self, *, stream: None = None) -> object: ...


def a_result_is_of_the_first_operands_kind(
    tensor: Tensor, parameter: torch.nn.Parameter, array: NDArray[np.float32], other: Producer
) -> None:
    assert_type(primcache.softmax(tensor, mask=array), Tensor)
    assert_type(primcache.relu(parameter), Tensor)
    assert_type(primcache.add(2.0, tensor), Tensor)
    assert_type(primcache.mul(tensor, other), Tensor)
    assert_type(primcache.softmax(array, out=array), NDArray[Any])
    assert_type(primcache.exp_(array), NDArray[Any])
    assert_type(primcache.sub(1, array), NDArray[Any])
    assert_type(primcache.conv2d(array, primcache.pack(array), tensor), NDArray[Any])
    assert_type(primcache.scaled_dot_product_attention(array, array, array), NDArray[Any])
    primcache.linear(other, other).__dlpack__()


def a_list_is_refused() -> None:
    primcache.softmax([1.0, 2.0])  # type: ignore[type-var]
