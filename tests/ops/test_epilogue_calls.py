"""Calls with an epilogue or a quantised result: bad input, shapes, layouts, aliasing and tracing."""

import random

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import mxgen
from mxgen import reference
from mxgen.ops import chunks
from mxgen.ops.operators import NoDerivativeError
from mxgen.ops.storage import FORMATS
from tests.support.fusing import GATE, Fused, assert_cast_of
from tests.support.multiplying import HAS_GPU, offsets

BF16, FP32 = torch.bfloat16, torch.float32
K = 32
EVERY_KIND = "y * r + c - s + x"


@pytest.fixture(params=["reference", "kernels"])
def place(request):
    return request.getfixturevalue("device") if request.param == "kernels" else torch.device("cpu")


def small(*shape, place="cpu", dtype=BF16, seed=0):
    """Integers, on which every step here is exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(place, dtype)


def exact(tensor):
    return tensor.detach().cpu().double().numpy()


def product(a, w):
    return exact(a) @ exact(w).swapaxes(-1, -2)


def every_kind(shape, place):
    shapes = {"r": (*shape[:-1], 1), "c": shape[-1:], "s": (), "x": shape}
    return {name: small(*each, place=place, seed=ord(name)) for name, each in shapes.items()}


def applied(y, epilogue, inputs=None, **options):
    return reference.apply_epilogue(y, epilogue, {name: exact(x) for name, x in (inputs or {}).items()}, **options)


def assert_equal(got, expected):
    np.testing.assert_array_equal(exact(got), expected, strict=True)


def assert_cast(q, values, format, layout="plain"):
    assert_cast_of(q, values, Fused(out_format=format, scale_layout=layout, derives=True))


def skip(tensor):
    return {"epilogue": "y + skip", "inputs": {"skip": tensor}}


ONE = torch.ones(())
BAD = [
    (skip(torch.ones(4, 5)), r"inputs\['skip'\]: got shape \(4, 5\), expected .*\(4, 1\) for a row.*\(4, 6\)"),
    (skip(torch.ones(4)), r"inputs\['skip'\]: got shape \(4,\)"),
    (skip(torch.ones(4, 6).double()), r"inputs\['skip'\]: got torch.float64"),
    (skip(torch.ones(4, 6).int()), r"inputs\['skip'\]: got torch.int32"),
    (skip(torch.ones(4, 6, device="meta")), r"inputs\['skip'\]: got a tensor on meta"),
    (skip(torch.ones(4, 6).to_sparse()), r"inputs\['skip'\]: got a sparse"),
    (skip(2.0), r"inputs\['skip'\]: got float"),
    (skip(None), r"inputs\['skip'\]: got NoneType"),
    (skip(np.ones((4, 6))), r"inputs\['skip'\]: got ndarray"),
    ({"epilogue": "gate * up + z", "inputs": {"z": torch.ones(4, 6)}}, r"inputs\['z'\]: got shape .*\(4, 3\)"),
    ({"epilogue": "y + skip"}, "unknown name 'skip'"),
    ({"epilogue": "relu", "inputs": {"skip": ONE}}, "inputs: got skip"),
    ({"inputs": {"skip": ONE}}, "only with an epilogue"),
    ({"epilogue": "y", "inputs": [ONE]}, "inputs: got list"),
    ({"epilogue": "y", "inputs": {"a,b": ONE}}, "the name 'a,b'"),
    ({"epilogue": "y", "inputs": {0: ONE}}, "the name 0"),
    ({"epilogue": "y", "inputs": {"y": ONE}}, "the name 'y'"),
    ({"epilogue": "y", "inputs": dict.fromkeys("abcdefg", ONE)}, "inputs: got 7"),
    ({"epilogue": torch.relu}, "epilogue: got builtin"),
    ({"epilogue": ""}, "epilogue: got"),
    ({"interleaved": True}, "interleaved: got True"),
    ({"epilogue": "relu", "interleaved": True}, "interleaved: got True"),
    ({"epilogue": "swiglu", "interleaved": "yes"}, "interleaved: got 'yes'"),
    ({"epilogue": "swiglu", "out": torch.ones(4, 6)}, r"out: got shape \(4, 6\), expected \(4, 3\)"),
    ({"epilogue": "swiglu", "bias": torch.ones(3)}, r"bias: got shape \(3,\), expected \(6,\)"),
    ({"epilogue": "relu", "out_scale": ONE}, "only with FP8 output"),
    ({"out_format": "mxfp9"}, "out_format: got 'mxfp9'"),
    ({"out_format": "bf16"}, "out_format: got 'bf16'"),
    ({"out_format": BF16}, "out_format: got"),
    ({"out_format": "mxfp8", "out": torch.ones(4, 6)}, "out: got a tensor"),
    ({"out_format": "mxfp8", "out_dtype": BF16}, "out_dtype: got one"),
    ({"out_format": "mxfp8", "out_dtype": "bf16"}, "out_dtype: got"),
    ({"out_format": "mxfp8", "out_scale": ONE}, "out_scale: got one"),
    ({"out_format": "mxfp8", "out_scale_layout": "grouped"}, "out_scale_layout: got 'grouped'"),
    ({"out_format": "mxfp8", "out_scale_layout": ["plain"]}, "out_scale_layout: got"),
    ({"out_format": "fp8_row", "out_scale_layout": "swizzled"}, "out_scale_layout: got 'swizzled'"),
    ({"out_scale_layout": "swizzled"}, "out_format: got None"),
    ({"out_global_scale": 1.0}, "out_format: got None"),
    ({"out_format": "mxfp8", "out_global_scale": 1.0}, "no e4m3 scales"),
    *(
        ({"out_format": "nvfp4", "out_global_scale": value}, "out_global_scale: got")
        for value in (0, -1.0, 1e-60, float("nan"), "per_matrix", torch.ones(2), ONE.double(), ONE.to("meta"))
    ),
]


@pytest.mark.parametrize(("options", "message"), BAD)
def test_bad_input_is_named(options, message):
    with pytest.raises((mxgen.ArgumentError, mxgen.ArgumentTypeError), match=message):
        mxgen.gemm(small(4, K), small(6, K), **options)


@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_bad_operands_are_named(format):
    a, options = small(4, K), {"epilogue": "swiglu", "out_format": format}
    with pytest.raises(mxgen.ArgumentError, match="N = 5 rows, expected an even"):
        mxgen.gemm(a, small(5, K), **options)
    with pytest.raises(mxgen.ArgumentTypeError, match="w: got NoneType"):
        mxgen.gemm(a, None, **options)
    with pytest.raises(mxgen.ArgumentError, match="offsets cut N"):
        mxgen.grouped_gemm(a[None], small(6, K), offsets([6], "cpu"), **options)
    with pytest.raises(mxgen.ArgumentError, match="offs: got None"):
        mxgen.grouped_gemm(a, small(1, 6, K), None, **options)


def test_meta_and_fake_tensors_give_the_real_layouts():
    def layouts(place):
        a, w = torch.ones(2, 5, K, dtype=BF16, device=place), torch.ones(70, K, dtype=BF16, device=place)
        y = mxgen.gemm(a, w, **skip(torch.ones(70, device=place)))
        q = mxgen.gemm(a, w, epilogue="swiglu", out_format="nvfp4", out_scale_layout="swizzled")
        with pytest.raises(mxgen.ArgumentError, match=r"inputs\['skip'\]: got shape"):
            mxgen.gemm(a, w, **skip(torch.ones(71, device=place)))
        return q.shape, [(t.shape, t.stride(), t.dtype) for t in (y, q.data, q.scale, q.global_scale)]

    with FakeTensorMode():
        fake = layouts("cpu")
    assert fake == layouts("meta") == layouts("cpu")


SHAPES = {
    "vector": ((K,), (40, K)),
    "folded": ((2, 3, 5, K), (40, K)),
    "batched": ((2, 5, K), (2, 40, K)),
    "one column": ((5, K), (1, K)),
    "no rows": ((0, K), (40, K)),
    "no matrices": ((0, 5, K), (40, K)),
    "no columns": ((5, K), (0, K)),
    "no k": ((5, 0), (40, 0)),
}


@pytest.mark.parametrize("case", SHAPES)
def test_every_kind_of_input_at_every_shape(place, case):
    a, w = (small(*shape, place=place) for shape in SHAPES[case])
    y = product(a, w)
    inputs = every_kind(y.shape, place)
    for _ in range(2):
        assert_equal(
            mxgen.gemm(a, w, epilogue=EVERY_KIND, inputs=inputs, out_dtype=FP32), applied(y, EVERY_KIND, inputs)
        )


def test_a_stack_that_cannot_be_folded(place):
    a, w = small(2, 5, K, place=place).sign() * 448, small(40, K, place=place)
    a[1] *= 2
    inputs, q = every_kind((2, 5, 40), place), mxgen.quantize(a, "fp8_tensor")
    got = mxgen.gemm(q, w, epilogue=EVERY_KIND, inputs=inputs, out_dtype=FP32)
    assert_equal(got, applied(product(a, w), EVERY_KIND, inputs))


PER_MATRIX = [("fp8_tensor", "plain"), ("fp8_128x128", "plain"), ("mxfp8", "swizzled"), ("nvfp4", "swizzled")]


@pytest.mark.parametrize(("format", "layout"), PER_MATRIX)
@pytest.mark.parametrize("case", SHAPES)
def test_a_quantised_result_is_the_cast_of_the_values(place, case, format, layout):
    a, w = (small(*shape, place=place) for shape in SHAPES[case])
    expected = mxgen.quantize(torch.tensor(product(a, w), dtype=FP32), format, scale_layout=layout)
    for _ in range(2):
        assert_same(mxgen.gemm(a, w, out_format=format, out_scale_layout=layout), expected)


def planes(result):
    if isinstance(result, torch.Tensor):
        return [result.detach().cpu()]
    found = [each.detach().cpu() for each in (result.data, result.scale, result.global_scale) if each is not None]
    return [each.view(torch.uint8) if each.element_size() == 1 else each for each in found]


def assert_same(got, expected):
    assert got.shape == expected.shape
    torch.testing.assert_close(planes(got), planes(expected), rtol=0, atol=0)


def grouped(grouping, ends, place):
    """Operands, and their product with zeros where no group writes."""
    count = len(ends)
    shapes = {"m": ((48, K), (count, 40, K)), "n": ((count, 5, K), (48, K)), "k": ((5, 48), (40, 48))}[grouping]
    a, w = (small(*shape, place=place) for shape in shapes)
    y = np.zeros({"m": (48, 40), "n": (5, 48), "k": (count, 5, 40)}[grouping])
    for group, cut in enumerate(map(slice, [0, *ends], ends)):
        if grouping == "m":
            y[cut] = product(a[cut], w[group])
        elif grouping == "n":
            y[:, cut] = product(a[group], w[cut])
        else:
            y[group] = product(a[:, cut], w[:, cut])
    return (a, w, offsets(ends, place)), y


@pytest.mark.parametrize("grouping", "mnk")
def test_groups_with_inputs_and_in_place(place, grouping):
    operands, y = grouped(grouping, [16, 16, 48], place)
    inputs = every_kind(y.shape, place)
    expected, inputs["x"] = applied(y, EVERY_KIND, inputs), inputs["x"].float()
    assert_equal(mxgen.grouped_gemm(*operands, epilogue=EVERY_KIND, inputs=inputs, out_dtype=FP32), expected)
    assert_equal(mxgen.grouped_gemm(*operands, epilogue=EVERY_KIND, inputs=inputs, out=inputs["x"]), expected)


@pytest.mark.parametrize("grouping", "mk")
@pytest.mark.parametrize("interleaved", [False, True])
def test_groups_with_a_gate(place, grouping, interleaved):
    operands, y = grouped(grouping, [16, 16, 48], place)
    got = mxgen.grouped_gemm(*operands, epilogue=GATE, interleaved=interleaved, out_dtype=FP32)
    assert_equal(got, applied(y, GATE, interleaved=interleaved))


@pytest.mark.parametrize(("format", "layout"), PER_MATRIX)
@pytest.mark.parametrize("grouping", "mnk")
@pytest.mark.parametrize("ends", [[16, 16, 48], [16, 32], []], ids=["whole", "short", "none"])
def test_groups_with_a_quantised_result(place, ends, grouping, format, layout):
    """What no group writes has no say in a scale that it shares."""
    operands, y = grouped(grouping, ends, place)
    got = mxgen.grouped_gemm(*operands, out_format=format, out_scale_layout=layout)
    expected = mxgen.quantize(torch.tensor(y, dtype=FP32), format, scale_layout=layout)
    end = max(ends, default=0)
    written = {"m": np.s_[:end], "n": np.s_[:, :end], "k": np.s_[:]}[grouping]
    assert_equal(mxgen.dequantize(got, dtype=FP32)[written], exact(mxgen.dequantize(expected, dtype=FP32)[written]))


LAYOUTS = {
    "padded": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded rows": lambda x: x[:1].expand(x.shape),
    "expanded columns": lambda x: x[..., :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(5,), (2, 5)])
def test_inputs_in_any_layout(place, rows, layout):
    a, w = small(*rows, K, place=place), small(40, K, place=place)
    for sign in (1, -1):  # a warm call must read its own inputs
        inputs = every_kind((*rows, 40), place)
        inputs = {name: LAYOUTS[layout](sign * x) if x.dim() else x for name, x in inputs.items()}
        expected = applied(product(a, w), EVERY_KIND, inputs)
        assert_equal(mxgen.gemm(a, w, epilogue=EVERY_KIND, inputs=inputs, out_dtype=FP32), expected)
        assert_cast(mxgen.gemm(a, w, epilogue=EVERY_KIND, inputs=inputs, out_format="mxfp8"), expected, "mxfp8")


@pytest.mark.parametrize("first", ["same", "apart"])
@pytest.mark.parametrize("transposed", [False, True])
def test_warm_calls_with_and_without_aliasing(place, first, transposed, monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 256)
    a, w, starts = small(40, K, place=place), small(40, K, place=place, seed=1), {"same": 0, "apart": 1600}
    for start in (starts[first], 0, 1600, 80, 0, 8, 1600, 0):
        memory = small(3200, place=place, dtype=FP32)
        out, c = (memory[at : at + 1600].view(40, 40) for at in (start, 0))
        out, c = (out.T, c.T) if transposed else (out, c)
        expected, version = product(a, w) + exact(c), out._version
        assert mxgen.gemm(a, w, epilogue="y + c", inputs={"c": c}, out=out) is out and out._version > version
        assert_equal(out, expected)


@pytest.mark.parametrize("part", [lambda c: c.T, lambda c: c[0], lambda c: c[:, :1], lambda c: c[0, 0], lambda c: c])
def test_another_input_may_be_part_of_the_output(place, part, monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 256)
    a, w = small(40, K, place=place), small(40, K, place=place, seed=1)
    for aliased in (False, True, False, True):
        c = small(40, 40, place=place, dtype=FP32)
        inputs = {"c": c, "d": part(c if aliased else c + 1)}
        expected = applied(product(a, w), "y * d + c", inputs)
        assert_equal(mxgen.gemm(a, w, epilogue="y * d + c", inputs=inputs, out=c), expected)


def test_the_output_may_be_both_an_operand_and_the_residual(place):
    w = small(K, K, place=place).sign()
    for _ in range(2):
        x = small(5, K, place=place)
        expected = product(x, w) + exact(x)
        assert_equal(mxgen.gemm(x, w, out=x, **skip(x)), expected)


@pytest.mark.parametrize("given", [None, 0.75, 2, "tensor"])
def test_global_scales(place, given):
    a, w = small(5, K, place=place), small(64, K, place=place)
    for value in (0.5, 0.25):
        scale = torch.full((1,), value, device=place) if given == "tensor" else given
        values = torch.tensor(applied(product(a, w), GATE), dtype=FP32, device=place)
        got = mxgen.gemm(a, w, epilogue=GATE, out_format="nvfp4", out_global_scale=scale)
        assert_same(got, mxgen.quantize(values, "nvfp4", global_scale=scale))


def test_out_scale_divides_after_the_expression(place):
    a, w, scale = small(5, K, place=place), small(40, K, place=place), torch.tensor(4.0, device=place)
    got = mxgen.gemm(a, w, epilogue="min(y, 8) + 3", out_dtype=torch.float8_e4m3fn, out_scale=scale)
    expected = torch.tensor((np.minimum(product(a, w), 8) + 3) / 4).float().to(torch.float8_e4m3fn)
    assert_equal(got.float(), exact(expected.float()))


def check_format(format, place):
    a, w = small(3, K, place=place), small(2 * 131, K, place=place)
    layout = "swizzled" if FORMATS[format].can_swizzle and len(format) % 2 else "plain"
    expected = mxgen.quantize(torch.tensor(applied(product(a, w), GATE), dtype=FP32), format, scale_layout=layout)
    assert_same(mxgen.gemm(a, w, epilogue=GATE, out_format=format, out_scale_layout=layout), expected)


OUT_FORMATS = [name for name, format in FORMATS.items() if not format.zero_point]


def test_every_format_on_the_cpu():
    for format in OUT_FORMATS:
        check_format(format, "cpu")


@pytest.mark.parametrize("format", random.Random(0).sample(sorted(OUT_FORMATS), 4))
def test_some_formats_on_kernels(device, format):
    check_format(format, device)


@pytest.mark.parametrize(("format", "layout"), [*PER_MATRIX, ("fp8_row", "plain")])
@pytest.mark.parametrize("elements", [256, 1024])
def test_chunks_do_not_show_in_a_quantised_result(monkeypatch, elements, format, layout):
    options = {"out_format": format, "out_scale_layout": layout}

    def results():
        yield mxgen.gemm(small(2, 9, K), small(2 * 136, K), epilogue=GATE, **options)
        yield mxgen.gemm(small(3, 9, K), small(3, 136, K), **skip(small(3, 9, 136)), **options)
        for grouping in "mnk":
            yield mxgen.grouped_gemm(*grouped(grouping, [16, 16, 32], "cpu")[0], **options)

    whole = list(results())
    monkeypatch.setattr(chunks, "ELEMENTS", elements)
    monkeypatch.setattr("mxgen.ops.gemm.cpu._BAND_CHUNKS", 2)
    for got, expected in zip(results(), whole, strict=True):
        assert_same(got, expected)


def block(x, w_in, w_out, total, offs):
    h = mxgen.gemm(x, w_in, epilogue="swiglu", out_format="nvfp4", out_scale_layout="swizzled")
    y = mxgen.gemm(h, w_out, epilogue="y * r + skip", inputs={"skip": x, "r": x[:, :1]})
    mxgen.gemm(y, w_in, epilogue="y + c", inputs={"c": total}, out=total)
    options = {"interleaved": True, "out_format": "nvfp4", "out_global_scale": 0.5}
    return h, y, mxgen.grouped_gemm(y, w_in[None], offs, epilogue="gate * up * s", inputs={"s": x[0, 0]}, **options)


def block_arguments(m, place):
    weights = small(70, K, place=place), mxgen.quantize(small(K, 35, place=place), "mxfp4")
    return small(m, K, place=place), *weights, small(m, 70, place=place, dtype=FP32), offsets([m], place)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_compiles_as_one_graph(dynamic):
    torch._dynamo.reset()
    place, counter = "cuda" if HAS_GPU else "cpu", CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=counter)
    for m in (5, 9, 200) if dynamic else (5,):
        ours, theirs = block_arguments(m, place), block_arguments(m, place)
        for got, expected in zip((*compiled(*ours), ours[3]), (*block(*theirs), theirs[3]), strict=True):
            assert_same(got, expected)
    assert counter.frame_count == 1


def test_opcheck():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "mxgen":
                calls.append((operator, arguments))
            return operator(*arguments, **options or {})

    calls, arguments = [], block_arguments(5, "cpu")
    with Recording():
        block(*arguments)
    assert {operator.name() for operator, _ in calls} == {"mxgen::gemm_epilogue", "mxgen::gemm_quantize"}
    for operator, arguments in calls:
        # opcheck compares its inputs' values, which torch cannot do for one-byte floats.
        raw = [x.view(torch.uint8) if torch.is_tensor(x) and x.element_size() == 1 else x for x in arguments]
        torch.library.opcheck(
            operator, raw, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )
    torch.library.opcheck(*calls[2], test_utils="test_aot_dispatch_dynamic")


@pytest.mark.parametrize("format", [None, "fp8_row", "nvfp4"])
def test_inputs_that_require_gradients_work_until_the_backward_pass(format):
    a, w, x = small(5, K), small(K, K), small(5, K, seed=1)
    got = mxgen.gemm(a, w, out_format=format, **skip(x.clone().requires_grad_()))
    assert_same(got, mxgen.gemm(a, w, out_format=format, **skip(x)))
    with pytest.raises(NoDerivativeError):
        mxgen.gemm(got, w).sum().backward()
