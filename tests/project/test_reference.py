"""The comparison that the other tests share can fail."""

import pytest
import torch

from tests.reference import DTYPES, assert_close


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_tolerance_lets_zeros_pass(dtype):
    expected, limit = torch.ones(3, dtype=dtype), round(1 / torch.finfo(dtype).eps)
    with pytest.raises(AssertionError):
        assert_close(torch.zeros_like(expected), expected, limit // 2)
    with pytest.raises(ValueError, match="zeros would pass"):
        assert_close(expected, expected, limit)
