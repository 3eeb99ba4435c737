"""Tensor maps: the driver's rules for making one, and the bytes that models/bulk_copy.cpp reads."""

from __future__ import annotations

import struct

from mxgen.errors import EmulationError
from mxgen.plan.program import TensorMap

# Bytes that 16 elements fill in global memory and in shared memory.
_BYTES_OF_16 = {"u8": (16, 16), "u16": (32, 32), "u32": (64, 64), "u4_padded": (8, 16), "u6_padded": (12, 16)}
_MAGIC = 0x70616D74


def encode(name: str, tensor_map: TensorMap, address: int) -> bytes:
    """The emulator's descriptor for `tensor_map` with its base at `address`."""
    shape, strides, box, swizzle = tensor_map.shape, tensor_map.strides, tensor_map.box, tensor_map.swizzle
    global_bytes, shared_bytes = _BYTES_OF_16[tensor_map.dtype]
    padded = global_bytes != shared_bytes
    align, row_bytes = 32 if padded else 16, box[0] * shared_bytes // 16
    rules = {
        "1 to 5 axes, and one stride fewer": 1 <= len(shape) == len(box) == len(strides) + 1 <= 5,
        f"a base that is a multiple of {align}": address % align == 0,
        f"strides that are multiples of {align}, below 2^40": all(s % align == 0 and 0 <= s < 2**40 for s in strides),
        "sizes from 1 to 2^32": all(1 <= size <= 2**32 for size in shape),
        "box sides from 1 to 256": all(1 <= side <= 256 for side in box),
        "box rows of a multiple of 16 bytes": row_bytes % 16 == 0,
        "a swizzle of 0, 32, 64 or 128": swizzle in (0, 32, 64, 128),
        "box rows no longer than the swizzle span": not swizzle or row_bytes <= swizzle,
        "box rows that fill the swizzle span (shorter ones have no model)": row_bytes >= swizzle,
        "padded rows in boxes of exactly 128 elements": not padded or (box[0] == 128 and shape[0] % 128 == 0),
    }
    for rule, holds in rules.items():
        if not holds:
            raise EmulationError(f"tensor map {name}: got {tensor_map}, expected {rule}")
    ones = (1,) * (5 - len(shape))
    header = (address, _MAGIC, len(shape), global_bytes, shared_bytes, swizzle)
    return struct.pack("<QI4B5q4q5i", *header, *shape, *ones, *strides, *ones, *box, *ones)
