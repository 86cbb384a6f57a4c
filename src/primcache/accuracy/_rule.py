"""The rule that one tensor is judged by."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from primcache.accuracy import _logits
from primcache.accuracy._copies import widen
from primcache.accuracy._result import Comparison
from primcache.accuracy._tolerance import Limits, Tolerance, coarsest, limits_of

# Masks are filled with -1e4 (-9984 in bfloat16), -1e9 or the dtype's least value.
_LEAST_MASK_FILL = 9984


class Size(NamedTuple):
    """How large some values are, in root mean square and at the worst element."""

    rms: float = 0.0
    worst: float = 0.0

    @staticmethod
    def of(values: Tensor) -> Size:
        worst = values.abs().max().item() if values.numel() else 0.0
        if not 0 < worst < math.inf:
            return Size(worst, worst)
        return Size(worst * (values / worst).square().mean().sqrt().item(), worst)

    def at_least(self, other: Size) -> Size:
        return Size(*map(max, self, other))


# Eager can be exact by luck, so its error counts as at least this many epsilons of the tensor's
# size. The 16-bit types sum in float32 and round once. In the wider ones the order of a long sum
# matters: adding n positive terms one by one, as a packed inner product does on AVX2, is off by
# 0.11 * sqrt(n) epsilons in root mean square, and by up to five times that at the worst element.
_LEAST_EPSILONS = {
    torch.bfloat16: Size(0.5, 0.5),
    torch.float16: Size(0.5, 0.5),
    torch.float32: Size(8, 32),
    torch.float64: Size(8, 32),
}


class Evidence:
    """What was measured of one tensor, from which `judge` gives a verdict under any tolerance."""

    def __init__(
        self,
        name: str,
        actual: Tensor | None,
        eager: Tensor | None,
        golden: Tensor | None,
        precision: torch.dtype,
        is_lowered: bool = False,
    ) -> None:
        """`is_lowered` says that the candidate was asked for a lower precision."""
        self.name = name
        self._logits = None
        self.precision = coarsest(precision, None if eager is None else eager.dtype)
        self._has_golden = golden is not None
        self._settled = _settle(name, actual, eager, golden)
        if self._settled or actual is None or eager is None:
            return
        self._shape = eager.shape
        if is_lowered and _logits.are_logits(name, eager):
            self._logits = actual, eager
        ours, theirs = _reals(actual), _reals(eager)
        truth = theirs if golden is None else _truth(golden, eager)
        # A fill value that both agree on would set a scale at which any error passes.
        is_fill = (ours == theirs) & (theirs.abs() >= _LEAST_MASK_FILL)
        self._measured = ours.isfinite() & truth.isfinite() & ~is_fill
        self._eager_error = self._error_of(theirs, truth)
        ours, truth = ours[self._measured], truth[self._measured]
        self._error, self._size = Size.of(ours - truth), Size.of(truth)
        if golden is None:
            self._cosine, self._norm_ratio = _similarity(ours, truth)

    def _error_of(self, eager: Tensor, truth: Tensor) -> Size:
        difference = (eager - truth)[self._measured]
        return Size.of(difference[difference.isfinite()])

    def add_sample(self, eager: Tensor | None, golden: Tensor | None) -> None:
        """Takes in eager's error on a nudged copy of the problem."""
        if self._settled or eager is None or golden is None:
            return
        if eager.shape == golden.shape == self._shape:
            error = self._error_of(_reals(eager), _truth(golden, eager))
            self._eager_error = self._eager_error.at_least(error)

    def judge(self, tolerance: Tolerance | None = None) -> Comparison:
        if self._settled:
            return self._settled
        by = self._by_error if self._has_golden else self._by_similarity
        rule, message, figures = by(limits_of(tolerance))
        verdict = Comparison(self.name, rule, message, figures, tolerance)
        if self._logits:
            return _logits.judge(verdict, *self._logits, limits_of(tolerance))
        return verdict

    def _by_error(self, limits: Limits) -> tuple[str | None, str, dict[str, float]]:
        info = torch.finfo(self.precision)
        floors = _LEAST_EPSILONS[self.precision]
        # Kernels may flush float32's subnormals to zero; float16's are normal to them.
        underflow = info.tiny * (info.eps if self.precision == torch.float16 else 1)
        figures, broken = {"golden_rms": self._size.rms}, []
        measures = zip(self._error, self._eager_error, self._size, floors, strict=True)
        for rule, (error, eager_error, size, floor) in zip(("rms", "max"), measures, strict=True):
            least = max(eager_error, floor * info.eps * size, underflow)
            allowed = max(limits.multiple * least, limits.atol)
            figures |= {
                f"{rule}_error": error,
                f"{rule}_eager_error": eager_error,
                f"{rule}_allowed": allowed,
            }
            if not error <= allowed:
                expected = f"expected {rule} error of at most {allowed:.3g}"
                broken.append((rule, f"{expected} (eager's is {eager_error:.3g}), got {error:.3g}"))
        return (*broken[0], figures) if broken else (None, "", figures)

    def _by_similarity(self, limits: Limits) -> tuple[str | None, str, dict[str, float]]:
        cosine, ratio = self._cosine, self._norm_ratio
        figures = {"cosine": cosine, "norm_ratio": ratio, "max_error": self._error.worst}
        if self._error.worst <= limits.atol:
            return None, "", figures
        if not cosine >= limits.cosine:
            expected = f"expected a cosine similarity of at least {limits.cosine:g}"
            return "cosine", f"{expected}, got {cosine:.6g}", figures
        if not abs(ratio - 1) <= limits.norm:
            expected = f"expected eager's norm to within {limits.norm * 100:g}%"
            return "norm", f"{expected}, got {ratio:.4g} times it", figures
        return None, "", figures


def _settle(
    name: str, actual: Tensor | None, eager: Tensor | None, golden: Tensor | None
) -> Comparison | None:
    """The verdict, if it is one that no tolerance has a say in."""
    if actual is None:
        return Comparison(name, "missing", "expected a value, as from eager, got none")
    if eager is None:
        return Comparison(name, "unexpected", "expected no value, as from eager, got one")
    if actual.shape != eager.shape:
        shapes = f"expected shape {tuple(eager.shape)}, got {tuple(actual.shape)}"
        return Comparison(name, "shape", shapes)
    if actual.dtype != eager.dtype:
        return Comparison(name, "dtype", f"expected {eager.dtype}, got {actual.dtype}")
    golden = eager if golden is None else golden
    if not (eager.is_floating_point() or eager.is_complex()):
        wrong = (actual != eager) & (actual != golden.to(eager.dtype))
        return _mismatch(name, "equal", wrong, actual, eager) or Comparison(name)
    ours, theirs = _reals(actual), _reals(eager)
    # Where eager overflows and float64 doesn't, a finite answer is judged by its error.
    in_doubt = ~(ours.isfinite() & _truth(golden, eager).isfinite())
    wrong_nan = in_doubt & (ours.isnan() != theirs.isnan())
    wrong_infinity = in_doubt & (ours.isinf() | theirs.isinf()) & (ours != theirs)
    return _mismatch(name, "nan", wrong_nan, ours, theirs) or _mismatch(
        name, "infinity", wrong_infinity, ours, theirs
    )


def _mismatch(
    name: str, rule: str, wrong: Tensor, actual: Tensor, eager: Tensor
) -> Comparison | None:
    if not (count := int(wrong.sum())):
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    message = (
        f"expected {eager[index].item():.9g} at {list(index)}, got {actual[index].item():.9g} "
        f"({count} of {wrong.numel()} positions differ)"
    )
    return Comparison(name, rule, message, {"mismatches": count, "elements": wrong.numel()})


def _reals(tensor: Tensor) -> Tensor:
    wide = widen(tensor)
    return torch.view_as_real(wide.resolve_conj()) if wide.is_complex() else wide.double()


def _truth(golden: Tensor, eager: Tensor) -> Tensor:
    """The golden within the range of eager's dtype, with eager's value where it has none."""
    values, info = _reals(golden), torch.finfo(eager.dtype)
    theirs = _reals(eager)
    is_overflow = theirs.isinf() & (values.abs() > info.max)
    return torch.where(values.isfinite() & ~is_overflow, values.clamp(info.min, info.max), theirs)


def _similarity(actual: Tensor, eager: Tensor) -> tuple[float, float]:
    """The cosine of the angle between two vectors, and the ratio of their norms."""
    ours, theirs = Size.of(actual).rms, Size.of(eager).rms
    if not (ours and theirs):
        return (1.0, 1.0) if ours == theirs else (0.0, math.inf if ours else 0.0)
    return ((actual / ours) * (eager / theirs)).mean().item(), ours / theirs
