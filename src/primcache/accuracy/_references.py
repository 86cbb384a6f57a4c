"""The two runs that a candidate is held against: torch's own, and the same in float64."""

from __future__ import annotations

from dataclasses import replace

import torch

from primcache.accuracy._copies import Subject, widen
from primcache.accuracy._randomness import Recorder, Replayer
from primcache.accuracy._run import Conditions, Run, run
from primcache.pytorch.control import override


def run_eager(subject: Subject, conditions: Conditions) -> Run:
    """Torch's answer, even from a model that is optimized already or calls primcache itself."""
    with override(strict=False):
        eager = run(subject.copy(), conditions)
        # Otherwise primcache would be measured against its own error, and always pass.
        return run(subject.copy(), conditions, mode=Recorder()) if eager.computed_calls else eager


def run_golden(subject: Subject, conditions: Conditions, eager: Run) -> Run:
    """The same computation as `eager` in float64 on the CPU. Raises if there is none."""
    exact = replace(conditions, autocast=None)
    with override(strict=False):
        golden = run(subject.copy(widen), exact)
        # With other random numbers, eager's error would seem huge and any candidate would pass.
        if not torch.equal(golden.generator_state, eager.generator_state):
            recorder = Recorder()
            run(subject.copy(), conditions, mode=recorder)
            replayer = Replayer(recorder.draws)
            golden = run(subject.copy(widen), exact, mode=replayer)
            if replayer.draws or not recorder.draws:
                raise RuntimeError("it draws other random numbers than eager does")
    values = golden.values
    for name, value in eager.values.items():
        if name not in values or values[name].shape != value.shape:
            found = tuple(values[name].shape) if name in values else None
            raise RuntimeError(f"expected {name} of shape {tuple(value.shape)}, got {found}")
    return golden
