"""OpenMP's settings can grant fewer threads than torch's count, which oneDNN counts on."""

import pytest
from support.processes import run_python

_PRODUCTS = """
    import ctypes, os, torch, primcache
    from torch import nn

    torch.set_grad_enabled(False)
    stack, images = torch.randn(1, 300, 300), torch.randn(2, 64, 30, 30)
    layers = [
        (nn.Conv2d(64, 128, 3, padding=1), images),
        (nn.Conv2d(64, 128, 1, bias=False), images),
        (nn.Conv2d(256, 128, 1, bias=False), torch.randn(1, 256, 3, 3)),
        (nn.Linear(300, 200), stack),
        (nn.LayerNorm(300), stack),
        (nn.GELU(), stack),
    ]
    torch.set_num_threads(1)
    expected = [stack @ stack, stack[0] @ stack[0], *(layer(input) for layer, input in layers)]

    # More than there are cores, which a dynamic OpenMP never grants.
    torch.set_num_threads(len(os.sched_getaffinity(0)) + 2)
    is_dynamic = ctypes.CDLL("libgomp.so.1").omp_get_dynamic
    before = is_dynamic()
    actual = []
    with primcache.record() as recording:
        for route in ("onednn", "fastest"):
            primcache.configure(route=route)
            actual += [primcache.matmul(each, each) for each in (stack, stack[0])]
            actual += [primcache.optimize(layer)(input) for layer, input in layers]
    assert is_dynamic() == before
    torch.set_num_threads(1)
    for ours, eager in zip(actual, expected * 2, strict=True):
        assert (ours - eager).abs().max() < 1e-5 * eager.abs().max()
    kernels = [event.impl for event in recording.events]
    assert len(kernels) == len(actual) and all(kernels), kernels
    assert not any(name.startswith("primcache:") for name in kernels[: len(expected)]), kernels
    assert kernels[-3:-1] == ["primcache:product", "primcache:layer_norm"], kernels
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "setting",
    ["OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=2", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"],
)
def test_every_result_is_whole(setting):
    name, value = setting.split("=")
    assert run_python(_PRODUCTS, **{name: value}).returncode == 0
