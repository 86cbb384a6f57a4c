import numpy as np
import pytest

from primcache.core import aliasing
from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Meta


def test_an_overlap_too_hard_to_decide_counts_as_one():
    first = Meta((1049, 1049, 1049), (36674, 61119, 85569), FLOAT32), 4096
    second = Meta((1049, 1049), (12223, 12224), FLOAT32), 4096 + 4 * 64023025
    arrays = aliasing._addresses(*first), aliasing._addresses(*second)
    with pytest.raises(RuntimeError, match="Exceeded max_work"):
        np.shares_memory(*arrays, aliasing._MOST_WORK)
    assert aliasing.share_memory(*first, *second)
