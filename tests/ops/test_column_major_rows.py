"""Column-major scales of A share plans between values of M, as row-major ones do."""

import pytest
import torch

import mxgen
from mxgen.ops.dispatch import PREPARED
from tests.ops.test_any_rows import K, N, q, with_no_first_call
from tests.support.multiplying import same_bits


@pytest.mark.parametrize("padding", [0, 3])
def test_a_new_m_is_not_checked_and_gives_the_bits_of_a_first_call(device, padding):
    def call(m):
        a = q("fp8_1x128", m, K, device=device)
        scale = torch.empty(K // 128, m + padding, device=device).T[:m].copy_(a.scale)
        return lambda: mxgen.gemm(mxgen.QTensor(a.data, scale, a.format), w)

    w = q("fp8_128x128", N, K, device=device)
    first, *others = map(call, (21, 2, 18, 24))
    PREPARED.clear()
    first()
    with with_no_first_call():
        got = [each() for each in others]
    for each, resized in zip(others, got, strict=True):
        PREPARED.clear()
        assert same_bits(each(), resized)
