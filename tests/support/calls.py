"""One ordinary call of every operator, for tests that go over the whole table."""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from support.dense import by_torch
from support.outcomes import in_onednn

import primcache
from primcache.ops.table import PUBLIC

NOT_IN_ONEDNN = {"rms_norm": "rms_norm", "group_norm": "group_norm", "instance_norm": "group_norm"}
"""Each with our kernel for it."""


class Call(NamedTuple):
    name: str
    shapes: tuple
    options: tuple = ()

    def __str__(self):
        words = ["x".join(map(str, shape)) for shape in self.shapes]
        return "-".join([self.name, *words, *(f"{key}={value}" for key, value in self.options)])

    def operands(self, dtype=torch.float32, requires_grad=False):
        values = [torch.randn(shape).to(dtype) for shape in self.shapes]
        if self.name in ("log", "sqrt", "div"):
            values[-1] = values[-1].abs() + 0.5
        elif PUBLIC[self.name].family == "activation":
            values[0] *= 4
        return [value.requires_grad_(requires_grad) for value in values]

    def _arguments(self, operands):
        names = [name.rstrip("?") for name in PUBLIC[self.name].operands]
        given = dict(zip(names[1:], operands[1:], strict=False)) | dict(self.options)
        if self.name == "batch_norm":
            values = torch.arange(1, operands[0].shape[1] + 1).to(
                operands[0].device, operands[0].dtype
            )
            given |= {"running_mean": values / 4, "running_var": values}
        return given

    def ours(self, *operands):
        return getattr(primcache, self.name)(operands[0], **self._arguments(operands))

    def in_place(self, *operands):
        return getattr(primcache, f"{self.name}_")(operands[0], **self._arguments(operands))

    def eager(self, *operands):
        return by_torch(self.name, operands[0], **self._arguments(operands))


def call(name, *shapes, **options):
    return Call(name, shapes, tuple(options.items()))


_POOLS = {"max_pool": "kernel_size", "avg_pool": "kernel_size", "adaptive_avg_pool": "output_size"}
_BY_NAME = {
    example.name: example
    for example in [
        call("softmax", (3, 5), dim=-1),
        call("log_softmax", (3, 5), dim=-1),
        call("matmul", (2, 3, 4), (4, 5)),
        call("bmm", (2, 3, 4), (2, 4, 5)),
        call("addmm", (5,), (3, 4), (4, 5)),
        call("linear", (2, 3, 4), (5, 4), (5,)),
        call("conv1d", (2, 3, 6), (4, 3, 3), (4,)),
        call("conv2d", (2, 3, 5, 4), (4, 3, 3, 2), (4,)),
        call("conv3d", (2, 2, 3, 3, 3), (4, 2, 2, 2, 2), (4,)),
        *(
            call(f"{name}{rank}d", (2, 3, *[4] * rank), **{option: 2})
            for name, option in _POOLS.items()
            for rank in (1, 2, 3)
        ),
        *(
            call(f"conv_transpose{rank}d", (2, 3, *[2] * rank), (3, 4, *[3] * rank), (4,), stride=2)
            for rank in (1, 2, 3)
        ),
        call("interpolate", (2, 3, 4, 3), scale_factor=2, mode="bilinear"),
        call("batch_norm", (2, 3, 4), (3,), (3,)),
        call("instance_norm", (2, 3, 5), (3,), (3,)),
        call("prelu", (2, 3, 4), (3,)),
        call("layer_norm", (3, 5), (5,), (5,), normalized_shape=(5,)),
        call("rms_norm", (3, 5), (5,), normalized_shape=(5,)),
        call("group_norm", (2, 6, 3), (6,), (6,), num_groups=2),
        call("scaled_dot_product_attention", (2, 3, 4), (2, 5, 4), (2, 5, 6), (3, 5)),
    ]
}
CALLS = [
    _BY_NAME.get(name) or call(name, *[(3, 5), (5,)][: len(op.operands)])
    for name, op in PUBLIC.items()
]
WITH_IN_PLACE_FORM = [example for example in CALLS if hasattr(primcache, f"{example.name}_")]
BY_OWNER = {
    "onednn": [example for example in CALLS if example.name not in NOT_IN_ONEDNN],
    "ours": [example for example in CALLS if example.name in NOT_IN_ONEDNN],
}


@contextmanager
def in_their_kernels(examples):
    """Asserts that the block runs these in oneDNN, or in our kernels if oneDNN has none of them."""
    if not all(example.name in NOT_IN_ONEDNN for example in examples):
        with in_onednn(len(examples)):
            yield
        return
    with primcache.record() as recording:
        yield
    expected = [f"primcache:{NOT_IN_ONEDNN[example.name]}" for example in examples]
    assert [event.impl for event in recording.events] == expected


def without_fallbacks(example):
    """Strict where oneDNN has the operator. Otherwise the block must make just that one call."""
    if example.name in NOT_IN_ONEDNN:
        return in_their_kernels([example])
    return primcache.override(route="onednn", strict=True)
