"""While other threads compete for its cores, a caller does its team's work alone."""

import subprocess
from pathlib import Path

import pytest
from support.processes import run_python

STALLED, WAKING, SMOOTH = (6000, 100), (900, 100), (5, 100)


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, pytestconfig):
    program, source = tmp_path_factory.mktemp("crowding") / "a", Path(__file__).parent
    headers = f"-I{pytestconfig.rootpath / 'native'}"
    subprocess.run(
        ["c++", "-std=c++17", headers, source / "crowding.cpp", "-o", program], check=True
    )

    def of(regions):
        text = " ".join(f"{waited} {spared}" for waited, spared in regions)
        return subprocess.check_output([program], input=text, text=True)

    return of


def test_repeated_stalls_pause_the_team_until_they_stop(verdicts):
    assert verdicts([STALLED] * 103) == "00" + "1" * 101
    assert verdicts([STALLED] * 3 + [WAKING] * 100 + [SMOOTH] * 100) == "00" + "1" * 100 + "0" * 101


def test_hiccups_and_waits_that_pay_do_not(verdicts):
    assert "1" not in verdicts(([(500_000, 100)] + [SMOOTH] * 50) * 9)
    assert "1" not in verdicts([(3000, 5000)] * 99 + [(150, 10)] * 999)


def test_a_crowded_core_changes_no_bit():
    run_python(
        """
        import os, torch, primcache
        from torch import nn
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        layers = nn.Conv1d(64, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.Linear(512, 512)
        model = primcache.optimize(nn.Sequential(*layers, nn.GELU(), nn.LayerNorm(512)))
        x = torch.randn(2, 64, 512)
        expected = model(x)
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
        assert all(torch.equal(model(x), expected) for _ in range(30))
        """,
        OMP_WAIT_POLICY="active",
    )
