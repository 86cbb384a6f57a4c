import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.outcomes import ISAS, in_onednn

import primcache
from primcache.core import native, settings
from primcache.kernels import routing

BAD = {
    "capacity": [-1, 1.0, True, "8", None, 2**31],
    "bypass_inplace": ["always", True, None, ["calls"]],
    "bypass_dynamic": ["calls", False],
    "route": ["torch", ""],
    "strict": [1, "yes", None],
    "verbose": [3, -1, True, "1"],
    "verbose_file": [2, "", b"log"],
    "onednn_capacity": [-1, 0.5, "many"],
    "max_isa": ["sse41", 2, ""],
}
ENVIRONMENT = {
    "capacity": ("7", 7, "-1"),
    "bypass_inplace": ("ops", "ops", "all"),
    "bypass_dynamic": ("never", "never", "0"),
    "route": ("onednn", "onednn", "fast"),
    "strict": ("1", True, "maybe"),
    "verbose": ("2", 2, "all"),
    "verbose_file": ("log.%p", "log.%p", None),
    "onednn_capacity": ("0", 0, "1.5"),
    "max_isa": ("AVX2", "avx2", "amx"),
}


def is_strict():
    try:
        primcache.exp(torch.zeros(2, dtype=torch.float64))
    except primcache.FallbackError:
        return True
    return False


def test_defaults():
    expected = (1024, "calls", "auto", "fastest", False, 0, None, None, None)
    assert tuple(getattr(settings.Settings(), name) for name in BAD) == expected


@pytest.mark.parametrize("name", settings.NAMES)
def test_bad_value_names_the_setting_and_changes_nothing(name):
    before = settings.process
    for value in BAD[name]:
        with pytest.raises(ValueError, match=f"^{name} must be .+, got "):
            primcache.configure(**{"capacity": 3, "strict": True, name: value})
        with pytest.raises(ValueError, match=name), primcache.override(**{name: value}):
            pass
    assert settings.process is before


def test_unknown_and_process_wide_names_are_refused():
    with pytest.raises(ValueError, match=r"among capacity.*'capacty'"):
        primcache.configure(capacty=3)
    with pytest.raises(ValueError, match="use configure"), primcache.override(capacity=3):
        pass


@pytest.mark.parametrize("name", settings.NAMES)
def test_environment_variable(name, monkeypatch):
    variable = f"PRIMCACHE_{name.upper()}"
    text, value, bad = ENVIRONMENT[name]
    monkeypatch.setenv(variable, text)
    assert getattr(settings._from_environment(), name) == value
    monkeypatch.setenv(variable, "")
    assert getattr(settings._from_environment(), name) == getattr(settings.Settings(), name)
    if bad:
        monkeypatch.setenv(variable, bad)
        with pytest.raises(ValueError, match=f"{variable} .*must be .+, got '{bad}'"):
            settings._from_environment()


def test_onednn_capacity_is_set_and_given_back():
    primcache.configure(onednn_capacity=None)
    default = native.onednn_capacity()
    primcache.configure(onednn_capacity=5)
    assert native.onednn_capacity() == 5
    primcache.configure(onednn_capacity=None)
    assert native.onednn_capacity() == default


def test_route_chooses_the_kernel_and_strict_does_not():
    gapped = torch.randn(8, 8)[:, ::2]
    with primcache.record() as recording:
        primcache.abs(gapped)
        for changes in ({"route": "onednn"}, {"strict": True}):
            with primcache.override(**changes):
                assert torch.equal(primcache.abs(gapped), gapped.abs())
    assert [event.impl.partition(":")[0] for event in recording.events] == [
        "primcache",
        "jit",
        "primcache",
    ]


def test_max_isa_only_lowers_the_instruction_set():
    def chosen(cap):
        primcache.configure(max_isa=cap)
        return routing.isa()

    assert [chosen(isa) for isa in ISAS] == list(ISAS)
    assert chosen("avx512") == chosen(None) == ISAS[-1]


def test_strict_raises_before_anything_is_written_or_counted():
    x, before = torch.ones(3, dtype=torch.float64), primcache.stats()
    with primcache.override(strict=True), pytest.raises(RuntimeError, match="dtype") as error:
        primcache.exp_(x)
    assert error.type is primcache.FallbackError
    assert x.eq(1).all()
    assert (primcache.stats() - before).calls == 0


def test_overrides_nest_unwind_and_follow_the_process():
    with primcache.override(strict=True):
        with primcache.override(route="onednn"):
            primcache.configure(bypass_dynamic="always")
            assert is_strict()
            with in_onednn() as recording:
                primcache.exp(torch.zeros(2))
            assert recording.events[0].reason == "dynamic"
        with pytest.raises(KeyError), primcache.override(strict=False):
            raise KeyError(is_strict())
        assert is_strict()
    assert not is_strict()


def test_override_stays_in_its_thread():
    together = threading.Barrier(2, timeout=60)

    def ask(strict):
        with primcache.override(strict=strict):
            together.wait()
            answer = is_strict()
            together.wait()
        return answer

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, [True, False])) == [True, False]


def test_override_stays_in_its_task():
    async def ask(strict):
        with primcache.override(strict=strict):
            await asyncio.sleep(0)
            return is_strict()

    async def both():
        return await asyncio.gather(ask(True), ask(False))

    assert asyncio.run(both()) == [True, False]


def test_stats_are_frozen_and_subtract():
    primcache.configure(capacity=1, route="onednn")
    primcache.exp(torch.zeros(1))
    before = primcache.stats()
    for length in (2, 2, 3):
        primcache.exp(torch.zeros(length))
    primcache.exp_(torch.zeros(4))
    primcache.exp(torch.zeros(0))
    change = primcache.stats() - before
    assert isinstance(change, primcache.Stats)
    assert (change.calls, change.hits, change.misses, change.evictions) == (5, 1, 2, 2)
    assert (change.entries, change.bypasses, change.fallbacks) == (1, {"inplace": 1}, {"empty": 1})
    assert change.create_seconds > 0
    assert change.bypasses["dynamic"] == 0
    assert "dynamic" not in change.bypasses
    with pytest.raises(dataclasses.FrozenInstanceError):
        change.hits = 0
    with pytest.raises(TypeError):
        change.bypasses["inplace"] = 0
    with pytest.raises(TypeError):
        change - 1
