"""One optimised model under threads, forked workers, distributed training and long use."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import small_models
from support.processes import run_python
from support.routes import on_default_kernels
from support.small_models import assert_same

import primcache


def test_four_threads_serve_one_model(accelerate):
    model = small_models.bert()
    requests = [torch.randint(99, (1, length)) for length in range(3, 83)]

    @torch.no_grad()
    def serve(tokens):
        return model(tokens)[0]

    expected = [serve(tokens) for tokens in requests]
    model = accelerate(model)
    serve(requests[0])
    with on_default_kernels(linears=13 * len(requests)), ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(serve, requests), expected, strict=True):
            assert_same(actual, wanted)


class Embedded(torch.utils.data.Dataset):
    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs

    def __len__(self):
        return len(self.inputs)

    @torch.no_grad()
    def __getitem__(self, index):
        with on_default_kernels(4, linears=2):
            return self.model(self.inputs[index])


def test_forked_data_loader_workers():
    model = small_models.mlp()
    inputs = [torch.randn(300 + index, 24) for index in range(6)]
    expected = [model(input).detach() for input in inputs]
    dataset = Embedded(primcache.optimize(model), inputs)
    dataset[0]
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    for actual, wanted in zip(loader, expected, strict=True):
        assert_same(actual, wanted)


_DISTRIBUTED = """
    import copy, os, torch, primcache
    from torch import distributed, nn

    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 3))

    rank = int(os.environ["RANK"])
    distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
    model, eager = primcache.optimize(make(rank)), make(0)
    batches = torch.randn(4, 2, 9, 12, generator=torch.Generator().manual_seed(5))

    def assert_agrees():
        with torch.no_grad():
            torch.testing.assert_close(model(batches[0]), eager(batches[0]))

    with torch.no_grad():
        model(batches[0])  # packs weights that the broadcast from rank 0 then overwrites
    parallel = nn.parallel.DistributedDataParallel(model)
    assert_agrees()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, fused=True) for m in (model, eager)]
    for batch in batches:
        parallel(batch[rank]).square().mean().backward()
        eager(batch).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_agrees()
    distributed.destroy_process_group()
    assert not primcache.stats().fallbacks
    print(primcache.stats().calls)
"""


@pytest.mark.heavy
def test_two_process_distributed_data_parallel(tmp_path):
    def run(rank):
        store = (tmp_path / "store").as_uri()
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        output = run_python(_DISTRIBUTED, RANK=str(rank), STORE=store, **variables).stdout
        return int(output.split()[-1])  # torch 2.10's gloo prints a line first

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, (0, 1))) == [6 * 3 + 4 * (3 + 3)] * 2


@pytest.mark.heavy
def test_memory_is_level_over_2000_requests():
    finished = run_python("""
        import os, random, torch, primcache
        from torch import nn

        def resident():
            with open("/proc/self/statm") as statm:
                return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        layers = nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.LayerNorm(128)
        model = primcache.optimize(nn.Sequential(*layers))
        random.seed(0)
        with torch.no_grad():
            for request in range(2000):
                if request == 1000:
                    halfway = resident()
                model(torch.randn(1, random.randint(10, 128), 128))
        assert not primcache.stats().fallbacks
        print(resident() - halfway, primcache.stats().calls)
    """)
    growth, calls = map(int, finished.stdout.split())
    assert calls == 8000
    assert growth < 2**21
