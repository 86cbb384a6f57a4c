"""The steps in time of an LSTM's or a GRU's layer, which build nothing for a new length."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Packed, Solution, Stage


class Recurrence(NamedTuple):
    weight: Packed
    is_lstm: bool
    directions: int
    stages: tuple[Stage | None, ...]
    result: Meta
    threads: int

    @property
    def family(self) -> object:
        return self.weight.values.shape


def _solve(problem: Recurrence) -> Solution:
    matrix = steps.Matrix(FLOAT32, *problem.weight.values.shape)
    return Solution(
        Steps(steps.Recurrence(matrix, problem.is_lstm, problem.directions)),
        problem.stages,
        format=WeightFormat.of_matrix(matrix, problem.threads),
        is_sizeless=True,
        reads_shapes=True,
    )


OURS = Candidate("primcache:recurrence", _solve)
