import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_bits
from support.images import RANKS, check, each, images
from support.outcomes import in_our_kernel
from support.pointwise import EVERY_ROUTE

import primcache

LINEAR = ["linear", "bilinear", "trilinear"]
FACTORS = st.sampled_from([0.5, 0.6, 1.0, 1.01, 1.7, 2.0, 2.04, 3.0])


@pytest.mark.parametrize("route", EVERY_ROUTE)
@given(RANKS, st.sampled_from(["nearest", "nearest-exact", "linear", "linear", "area"]), st.data())
def test_any_interpolation(route, rank, mode, data):
    options = data.draw(
        st.fixed_dictionaries({"size": each(rank, 1, 20)})
        | st.fixed_dictionaries(
            {"scale_factor": st.tuples(*[FACTORS] * rank), "recompute_scale_factor": st.booleans()}
        )
    )
    atol = 0 if "nearest" in mode else None
    if mode == "linear":
        mode, options["align_corners"] = LINEAR[rank - 1], data.draw(st.booleans())
    options |= {"mode": mode, "atol": atol, "onednn_may_refuse": True}
    check("interpolate", "resample", route, data.draw(images(rank)), **options)


@given(RANKS, st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_onednn_takes_powers_of_two(rank, factor, is_linear, data):
    mode = LINEAR[rank - 1] if is_linear else "nearest"
    check("interpolate", None, "onednn", data.draw(images(rank)), scale_factor=factor, mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("rank", "channels", "is_last"),
    [(1, 4, False), (2, 4, False), (2, 3, True), (2, 4, True), (3, 4, False), (3, 4, True)],
)
def test_positions_round_as_in_the_loop_that_torch_would_use(mode, rank, channels, is_last):
    """Its loops disagree where a position falls on a border, and where a factor adds nothing."""
    lone = (1,) * (rank - 1)
    targets = [{"size": (*lone, size)} for size in (41, 47, 49, 127, 128, 141, 287)]
    targets += [{"scale_factor": (*lone, factor)} for factor in (1.01, 1.1, 2.04, 2.2)]
    for width in (*range(2, 16, 2), 22, 42, 600):
        input = torch.randn(1, *lone, width, channels).movedim(-1, 1)
        input = input if is_last else input.contiguous()
        for options in targets:
            with in_our_kernel("resample"):
                actual = primcache.interpolate(input, mode=mode, **options)
            assert_same_bits(actual, F.interpolate(input, mode=mode, **options))


@pytest.mark.parametrize("factor", [0.013, 0.7, 1.3])
@pytest.mark.parametrize("is_last", [False, True])
def test_shares_are_eagers_far_along_a_line(factor, is_last):
    input = torch.randn(1, 30000, 5).mT if is_last else torch.randn(1, 5, 30000)
    with in_our_kernel("resample"):
        actual = primcache.interpolate(input, scale_factor=factor, mode="linear")
    torch.testing.assert_close(actual, F.interpolate(input, scale_factor=factor, mode="linear"))


@pytest.mark.parametrize("options", [{"mode": "bicubic"}, {"mode": "bilinear", "antialias": True}])
def test_other_filters_fall_back(options):
    input = torch.randn(1, 2, 9, 9)
    with primcache.record() as recording:
        actual = primcache.interpolate(input, 4, **options)
    assert_same_bits(actual, F.interpolate(input, 4, **options))
    assert [(it.outcome, it.reason) for it in recording.events] == [("fallback", "unimplemented")]


def test_a_tensor_is_a_factor_only_where_torch_takes_one():
    input, factor = torch.randn(1, 2, 4), torch.tensor(2.0)
    for space in (primcache, F):
        assert space.interpolate(input, None, factor, recompute_scale_factor=True).shape[2] == 8
        with pytest.raises(TypeError):
            space.interpolate(input, None, factor)
