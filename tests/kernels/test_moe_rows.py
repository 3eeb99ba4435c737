"""The rows that a layer's own kernels write, byte for byte, in every form that a matmul may ask for."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference
from mxgen.formats import BF16, E8M0, FP16, FP32, get_format
from mxgen.ops.dispatch import Runner, device_for
from mxgen.ops.storage import TORCH_DTYPES
from mxgen.plan.gemm.decode import as_stored, shifted, widened
from mxgen.plan.k_order import BY_BLOCKS, BY_WORDS
from mxgen.plan.moe.examples import example_layer
from mxgen.plan.moe.form import RowForm
from mxgen.plan.moe.kernels import Sorted, add_dispatch, add_hidden_pass
from mxgen.plan.placement import View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.reference.codes import nearest
from mxgen.reference.moe import cast_rows
from mxgen.reference.quantized import element_values, multiply_groups, scale_values
from tests.support.multiplying import gaussian
from tests.support.routing import choices

TOP, EXPERTS, K = 3, 5, 600


def stored(name, order=None):
    return replace(as_stored(get_format(name)), k_order=order)


def wide(name, to, order=None):
    return replace(widened(get_format(name), to, "pass"), k_order=order)


FORMS = {
    "bf16 by words": (BF16, stored("bf16", BY_WORDS)),
    "fp8_row by blocks": (BF16, stored("fp8_row", BY_BLOCKS)),
    "fp8_1x128 from fp16": (FP16, stored("fp8_1x128")),
    "mxfp6": (BF16, stored("mxfp6_e3m2")),
    "nvfp4": (FP16, stored("nvfp4")),
    "e4m3 scales by row": (BF16, stored("e2m1_e4m3_row")),
    "mxfp4 decoded by words": (BF16, wide("mxfp4", BF16, BY_WORDS)),
    "mxfp8 decoded beside its scales": (BF16, wide("mxfp8", FP16)),
    "mxfp8 shifted by blocks": (BF16, replace(shifted(get_format("mxfp8"), "fast"), k_order=BY_BLOCKS)),
    "nvfp4 shifted": (BF16, shifted(get_format("nvfp4"), "fp8")),
}


def rows_of(number, count, k=K):
    """With a row of zeros, one with NaN and Inf, and one whose blocks lie far apart."""
    x = reference.dequantize(gaussian("fp16", count, k))
    x[0], x[1, [3, k // 2]], x[2, :64] = 0, (np.nan, np.inf), x[2, :64] * 2.0**-13
    return nearest(x, number)


def expected_rows(x, form):
    """The values of the codes, in order and filled up with zeros, and the scales and global scales."""
    q, order = cast_rows(x, form.format), form.decode.k_order
    codes, scales = element_values(q), scale_values(q)
    if form.decode.scaling in ("values", "row"):
        codes = multiply_groups(codes, scales, q.format)
    if form.shifts:
        largest = np.nan_to_num(scales, nan=np.nan if q.format.scale == E8M0 else 448).max(-1, keepdims=True)
        scales = 2.0 ** (np.floor(np.log2(largest)) - form.decode.headroom)
        codes = nearest(codes / scales, form.decode.to)
    ordered = np.zeros((len(x), form.row_bytes(q.k) * 8 // form.written.element.bits))
    ordered[:, [order.place_of(k) if order else k for k in range(q.k)]] = codes
    return ordered, scales, q.global_scale


class Rig:
    """Runs one kernel on tensors of its own, where a layer has scratch."""

    def __init__(self, place, source, decode, tokens, k=K):
        self.place, self.device = place, device_for(place)
        self.form, self.program = RowForm.of(source, decode, self.device.machine.target), Program(self.device.machine)
        self.layer = example_layer(get_format("bf16"), tokens, EXPERTS, TOP, k, k, expression=None, number=source)
        self.tensors, pairs = {}, tokens * TOP
        self.found = Sorted(self.buffer("offsets", 4 * EXPERTS), self.buffer("routes", 8 * pairs))
        rows = self.form.allocate(Program(self.device.machine), pairs, k, stride=2 * k + -2 * k % 256)
        views = {
            name: replace(view, pointer=self.buffer(name, view.pointer.reach))
            for name, view in rows.planes().items()
            if view != View()
        }
        self.rows = replace(rows, **views)

    def buffer(self, name, nbytes):
        self.tensors[name] = torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=self.place)
        return Pointer(Buffer(name, nbytes))

    def run(self, **given):
        tensors = self.tensors | {name: tensor.to(self.place) for name, tensor in given.items()}
        Runner(self.device, self.place, self.program, list(tensors))(*(each.data_ptr() for each in tensors.values()))
        return {name: tensor.cpu().view(torch.uint8).numpy() for name, tensor in tensors.items()}

    def assert_rows(self, memory, x):
        """The first rows hold `x`. Returns the bytes of the rest."""
        codes, scales, outer = expected_rows(x, self.form)
        written, data = self.form.written, memory["data"].reshape(self.rows.rows, -1)
        got = reference.unpack(data[: len(x), : self.rows.row_bytes], written.element, codes.shape[1])
        finite = np.isfinite(scales).all(-1) | (not self.form.shifts)  # a factor of NaN leaves the codes free
        np.testing.assert_array_equal(reference.decode(got, written.element)[finite], codes[finite])
        if written.scale:
            got = (
                memory["scale"].view(np.float32)
                if written.scale == FP32
                else reference.decode(memory["scale"], written.scale)
            )
            np.testing.assert_array_equal(got.reshape(self.rows.rows, -1)[: len(x)], scales)
        if outer is not None:
            np.testing.assert_array_equal(memory["global_scale"].view(np.float32)[: len(x), None], outer)
        return data[len(x) :]


def assert_dispatches(place, name, tokens, k=K, few=None):
    rig, (ids, weights) = Rig(place, *FORMS[name], tokens, k), choices(tokens, TOP, EXPERTS)
    x, ids[:3, 0] = rows_of(rig.form.source, tokens, k), 1
    add_dispatch(rig.program, rig.layer, rig.form, rig.rows, rig.found, few=few)
    given = {"expert_ids": torch.tensor(ids).int(), "expert_weights": torch.tensor(weights)}
    memory = rig.run(x=torch.tensor(x).to(TORCH_DTYPES[rig.form.source]), **given)

    present = np.flatnonzero((ids >= 0) & (ids < EXPERTS))
    pairs, positions = present[np.argsort(ids.flat[present], kind="stable")], np.full(ids.size, -1)
    positions[pairs] = range(len(pairs))
    assert (
        memory["offsets"].view(np.int32).tolist() == np.bincount(ids.flat[pairs], minlength=EXPERTS).cumsum().tolist()
    )
    assert memory["routes"].view(np.int32)[::2].tolist() == positions.tolist()
    assert (rig.assert_rows(memory, x[pairs // TOP]) == 0xFF).all()


@pytest.mark.parametrize("name", FORMS)
def test_dispatch_writes_each_form_in_a_stable_order(hopper, name):
    assert_dispatches(hopper, name, 7)


@pytest.mark.parametrize(("tokens", "k"), [(1403, 80), (5, 16400)], ids=["rounds", "chunks"])
def test_dispatch_of_many_pairs(device, tokens, k):
    assert_dispatches(device, "fp8_row by blocks", tokens, k, few=False)


@pytest.mark.parametrize("name", ["bf16 by words", "fp8_row by blocks", "nvfp4"])
@pytest.mark.parametrize(("tokens", "k"), [(200, 80), (2, 4200)], ids=["steps", "chunks"])
def test_the_pass_rewrites_covered_rows_in_place(device, name, tokens, k):
    rig = Rig(device, *FORMS[name], tokens, k)
    x, before = rows_of(rig.form.source, tokens * TOP - 2, k), rig.tensors["data"].view(tokens * TOP, -1)
    before[: len(x), : 2 * k] = torch.tensor(x).to(TORCH_DTYPES[rig.form.source]).view(torch.uint8)
    add_hidden_pass(rig.program, rig.layer, rig.form, rig.rows, rig.found, gates=False)
    memory = rig.run(offsets=torch.tensor([0, 0, 1, 1, len(x)], dtype=torch.int32))
    assert (rig.assert_rows(memory, x) == 0xFF).all()
