"""The kernels of a layer that are not matmuls: dispatch, the pass over the hidden rows, and combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mxgen.formats import WIDE, ceil_div, round_up
from mxgen.plan.cast.config import PARTIALS_BYTES
from mxgen.plan.cast.problem import RUN
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.problem import Output
from mxgen.plan.moe.form import RowForm
from mxgen.plan.moe.layer import MAX_EXPERTS, MAX_TOP, Layer
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Argument, Long, Pointer, Program
from mxgen.plan.shared_memory import Region, SharedMemory

FEW_PAIRS = 256  # are sorted by comparing each with all the others
FEW_THREADS = 512
MANY_THREADS = MAX_TOP
HIDDEN_THREADS = 256
COMBINE_THREADS = 128
HIDDEN_BLOCKS_PER_SM = 16
HIDDEN_STEPS = 4  # the most that a block takes, so that it can load one step ahead


@dataclass(frozen=True)
class RowKernel:
    """What the templates that extend moe/rows are rendered from."""

    form: RowForm
    in_place: bool = False
    gate: Epilogue | None = None
    max_experts: ClassVar[int] = MAX_EXPERTS

    def regions(self, threads: int) -> list[Region]:
        staging = self.form.written.element.bytes_for(threads * RUN) * self.form.staged
        return [
            Region("partials", PARTIALS_BYTES, "each warp's share of a reduction"),
            Region("staging", staging, "each warp's runs, in the order that they are stored"),
        ]


@dataclass(frozen=True)
class Sorted:
    """What dispatch finds out."""

    offsets: Pointer  # int32 (experts,): where each expert's rows end
    routes: Pointer  # for each pair, the int32 position of its row or -1, and its fp32 weight

    @classmethod
    def scratch(cls, program: Program, layer: Layer) -> Sorted:
        return cls(program.scratch(4 * layer.experts), program.scratch(8 * layer.pairs))


def _runs(to: PlacedOperand) -> int:
    """That cover a row of `to`, with its padding."""
    return ceil_div(8 * round_up(to.row_bytes, 16), RUN * to.format.element.bits)


def _log2_row_threads(to: PlacedOperand, threads: int) -> int:
    return (min(max(_runs(to), 32), threads) - 1).bit_length()


def _row_args(form: RowForm, to: PlacedOperand, k: int, threads: int) -> dict[str, Argument]:
    """For moe/rows. `k` counts the elements that it reads."""
    log2_row_threads = _log2_row_threads(to, threads)
    args: dict[str, Argument] = {"to": to.data.pointer.to("u8"), "to_row_stride": Long(to.data.row_stride)}
    if number := form.written.scale:
        args |= {"to_scale": to.scale.pointer.to(f"u{number.bits}"), "scale_columns": to.scale_columns}
    if form.cast.has_global_scale:
        args["to_global"] = to.global_scale.pointer.to("float")
    return args | {
        "k": k,
        "row_pieces": ceil_div(to.row_bytes, 16),
        "log2_row_threads": log2_row_threads,
        "chunks": ceil_div(_runs(to), 1 << log2_row_threads),
    }


def add_dispatch(
    program: Program, layer: Layer, form: RowForm, to: PlacedOperand, found: Sorted, *, few: bool | None = None
) -> None:
    """Writes the rows of `layer.x` to `to`, sorted by expert. `few` picks the kernel, for those who list them."""
    few = layer.pairs <= FEW_PAIRS if few is None else few
    name, threads = ("dispatch_few", FEW_THREADS) if few else ("dispatch", MANY_THREADS)
    kernel, tokens, top = RowKernel(form), layer.x.rows, layer.routing.top
    args, regions = _row_args(form, to, layer.x.k, threads) | _token_args(layer, found), kernel.regions(threads)
    if few:
        blocks = tokens + 1
        regions.append(Region("keys", 4 * threads, "each pair's place in the order"))
    else:
        block_tokens = ceil_div(tokens, program.machine.sms)
        blocks = ceil_div(tokens, block_tokens)
        args |= {"id_loads": _wide_id_loads(layer), "block_tokens": block_tokens, "round_tokens": threads // top}
        regions += [
            Region("cursors", 4 * MAX_EXPERTS, "for each expert, its pairs before the block's; then its next position"),
            Region("later", 4 * MAX_EXPERTS, "for each expert, its other pairs"),
            Region("experts", 4 * threads, "the expert of each pair of a round, or -1"),
        ]
    regions.append(Region("positions", 4 * threads, "where the block's pairs lie among the sorted rows, or -1"))
    shared = SharedMemory.of(regions)
    program.launch(
        f"moe_{name}_{form.label}", f"moe/{name}.cu.j2", kernel, args, grid=blocks, threads=threads, shared=shared
    )


def _wide_id_loads(layer: Layer) -> int:
    """Of 16 bytes. The ids that these do not cover are read one by one."""
    ids, top = layer.routing.ids, layer.routing.top
    contiguous = (top == 1 or ids.column_stride == 1) and (layer.x.rows == 1 or ids.row_stride == top)
    return layer.pairs * layer.routing.id_bits // 128 if contiguous and ids.pointer.aligned(16) else 0


def _token_args(layer: Layer, found: Sorted) -> dict[str, Argument]:
    """For moe/tokens."""
    x, routing = layer.x, layer.routing
    ids, weights = routing.ids, routing.weights
    return {
        "x": x.data.to("const u16"),
        "x_row_stride": Long(x.row_stride),
        "x_k_stride": Long(x.k_stride),
        "ids": ids.pointer.to("const u32"),
        "ids_row_stride": Long(ids.row_stride),
        "ids_column_stride": Long(ids.column_stride),
        "weights": weights.pointer.to("const u16"),
        "weights_row_stride": Long(weights.row_stride),
        "weights_column_stride": Long(weights.column_stride),
        "offsets": found.offsets.to("int"),
        "routes": found.routes.to("int2"),
        "x_aligned": int(x.aligned),
        "long_ids": int(routing.id_bits == 64),
        "weights_type": list(WIDE).index(routing.weight_number.name),
        "tokens": x.rows,
        "top": routing.top,
        "experts": layer.experts,
    }


def add_hidden_pass(
    program: Program, layer: Layer, form: RowForm, hidden: PlacedOperand, found: Sorted, *, gates: bool
) -> None:
    """Each row of `hidden` starts as 16-bit values, or with `gates` as gate and up, and ends in `form`."""
    gate = None
    if gates:
        gate = Epilogue(layer.x.number, False, expression=layer.expression, interleaved=layer.interleaved)
    kernel, rows_a_step = RowKernel(form, True, gate), HIDDEN_THREADS >> _log2_row_threads(hidden, HIDDEN_THREADS)
    steps = layer.pairs // (rows_a_step * HIDDEN_BLOCKS_PER_SM * program.machine.sms)
    block_rows = rows_a_step * min(max(steps, 1), HIDDEN_STEPS)
    args = _row_args(form, hidden, layer.inner, HIDDEN_THREADS) | {"rows": layer.pairs, "block_rows": block_rows}
    args["last_offset"] = found.offsets.to("const int") + 4 * (layer.experts - 1)
    program.launch(
        f"moe_hidden_{gate.label.removesuffix(layer.x.number.name) if gate else ''}{form.label}",
        "moe/hidden.cu.j2",
        kernel,
        args,
        grid=ceil_div(layer.pairs, block_rows),
        threads=HIDDEN_THREADS,
        shared=SharedMemory.of(kernel.regions(HIDDEN_THREADS)),
    )


def add_combine(program: Program, layer: Layer, outputs: Output, found: Sorted) -> None:
    """The rows of `outputs` start on 16 bytes, and may be read up to the next."""
    x, row_pieces = layer.x, ceil_div(layer.x.k, 8)
    args: dict[str, Argument] = {
        "outputs": outputs.data.to("const u16"),
        "outputs_row_stride": Long(outputs.row_stride),
        "routes": found.routes.to("const int2"),
        "out": layer.out.to("u16"),
        "out_aligned": int(layer.out.aligned(16, 2 * x.k)),
        "tokens": x.rows,
        "top": layer.routing.top,
        "k": x.k,
        "row_pieces": row_pieces,
    }
    blocks = ceil_div(x.rows * row_pieces, COMBINE_THREADS)
    name = f"moe_combine_{x.number.name}"
    program.launch(name, "moe/combine.cu.j2", x.number, args, grid=blocks, threads=COMBINE_THREADS)
