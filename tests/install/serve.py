"""What a user does with an installed wheel: optimise a model, store it, load it and serve."""

import shutil
from pathlib import Path

import primcache

optimize = primcache.optimize  # before torch is imported, which brings the OpenMP runtime

import torch  # noqa: E402

assert not any(map(shutil.which, ("cc", "c++", "gcc", "g++", "clang")))


def make():
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))


torch.manual_seed(0)
model, requests = make().eval(), [torch.randn(length, 64) for length in (9, 37, 41)]
with torch.no_grad():
    expected = [*map(model, requests)]
    optimize(model, precision="int8", freeze=True, compile=True)
    primcache.save_model(model, "model.safetensors")
    with torch.device("meta"):
        served = make()
    primcache.load_model(served, "model.safetensors")
    with primcache.record() as recording:
        torch.testing.assert_close([*map(served, requests)], expected, rtol=0, atol=0.1)
assert sum(event.impl.startswith("primcache:int8") for event in recording.events) == 6

mapped = Path("/proc/self/maps").read_text().split()
(runtime,) = {Path(name).parent for name in mapped if "libgomp" in name}
assert runtime.parts[-2:] == ("torch", "lib"), runtime
print(primcache.__file__)
