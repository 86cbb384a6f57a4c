"""Calls in which torch recomputes special values are counted."""

import pickle

import torch
from support.outcomes import in_onednn
from torch import nn

import primcache


def test_a_repaired_call_counts_once_beside_its_outcome():
    before = primcache.stats()
    with in_onednn(3):
        for first in (1.0, torch.nan, torch.nan):
            primcache.relu(torch.tensor([first, 1.0]))
    primcache.relu(torch.tensor([torch.nan], dtype=torch.float64))
    change = primcache.stats() - before
    assert (change.calls, change.misses, change.hits, change.repairs) == (4, 1, 2, 2)


def test_each_repaired_layer_of_a_compiled_run_counts():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    compiled, before = torch.compile(model, backend="primcache"), primcache.stats()
    with torch.no_grad(), in_onednn(2):
        assert compiled(torch.full((3, 8), torch.nan)).isnan().all()
    assert (primcache.stats() - before).repairs == 2


def test_stats_without_repairs_still_construct_and_unpickle():
    stats = primcache.Stats(3, 2, 1, 0, 1, 0.5, {}, {})
    del vars(stats)["repairs"]
    assert pickle.loads(pickle.dumps(stats)) == primcache.Stats(3, 2, 1, 0, 1, 0.5, {}, {}, 0)
