"""What shifting a row onto one power of two must give."""

import numpy as np

from mxgen.formats import E4M3, E5M2, E8M0
from mxgen.reference.codes import nearest
from mxgen.reference.quantized import element_values, global_values, scale_values


def shifted(q):
    """The rows as FP8 values, and the factor of each: a power of two times the global scale."""
    element, scale = q.format.element, q.format.scale
    container = E5M2 if element == E5M2 else E4M3
    codes, scales = element_values(q), np.repeat(scale_values(q), q.format.group_k, -1)[..., : q.k]
    top = container.emax - (element.max / 2**element.emax > 1.75) - (scale != E8M0)
    largest = np.where((codes != 0) & np.isfinite(scales), np.abs(scales), 0).max(-1, keepdims=True)
    factor = 2.0 ** (np.floor(np.log2(np.maximum(largest, 2.0**-scale.bias))) + element.emax - top)
    return nearest(codes * scales / factor, container), factor * global_values(q.global_scale, q.shape)


def rounded(q):
    """The values that the shifted rows stand for."""
    return np.multiply(*shifted(q))
