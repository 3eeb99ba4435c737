"""Specs with an epilogue: their keys, their ops, their lists of kernels, and the checks of those kernels."""

import functools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxgen
from mxgen import resources
from mxgen.cli.generated import file_text
from mxgen.ops.gemm import call, quantizing
from mxgen.ops.storage import DTYPES
from mxgen.plan.gemm.examples import resized
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.plan.variants import call_variants, large_problem, spec_kernels
from mxgen.spec import find_specs, load_spec
from mxgen.targets import TARGETS, Machine
from mxgen.tune.tasks import parse_shape, spec_tasks
from mxgen.verify import spec_check
from mxgen.verify.cases import gemm_trial
from tests.emulator import emulated
from tests.ops.test_op import randn, same
from tests.support.multiplying import relaid
from tests.support.proving_rig import EmulatorRig

SHIPPED = [spec for spec in find_specs([str(resources.SPECS)])[0] if spec.has_epilogue]
GATED = {"format": "mxfp8", "epilogue": "silu(gate) * up * r + x", "inputs": {"x": "matrix", "r": "row"}}
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "epilogue: gelu(y)  +  skip",
            r"2:23: epilogue: got the unknown name 'skip', .*\n  gelu\(y\) \+ skip\n {12}\^{4}$",
        ),
        ("epilogue: &it 'y ** 2'", r"2:16: epilogue: got 'y \*\* 2'"),
        ("epilogue: >-\n  y +\n    gleu(y)", "4:5: epilogue: got the unknown function 'gleu'"),
        ("epilogue: y +", "2:14: epilogue: got bad syntax"),
        ('epilogue: "y \\x2b z"', "2:11: epilogue: got the unknown name 'z'"),
        ("epilogue: -relu", "2:12: epilogue: got the function relu with no arguments"),
        ("epilogue: [y]", r"2:11: epilogue: got \['y'\], expected one of relu"),
        ("epilogue: y" + " + y" * 200, "2:11: epilogue: got 801 characters"),
        ("epilogue: y + r\ninputs: {r: row, s: row}", "3:18: inputs: got s, expected only names"),
        ("epilogue: y + r\ninputs: {r: rows}", r"3:13: inputs: got 'rows' \(did you mean 'row'\?\)"),
        ("epilogue: y + r\ninputs: {r: row, r: row}", "3:18: inputs: got 'r', expected each name only once"),
        ("epilogue: y\ninputs: {up: row}", "3:10: inputs: got the name 'up'"),
        ("epilogue: y + r\ninputs: [r]", "3:9: inputs: got .*, expected a mapping"),
        ("inputs: {r: row}", "2:9: inputs: .*only with an epilogue"),
        ("epilogue: relu\ninterleaved: true", "3:14: interleaved: .*gate and up"),
        ("epilogue: swiglu\nop: grouped_gemm\ngrouping: n", "2:11: epilogue: .*with grouping n"),
        ("out_format: bf16", "2:13: out_format: got 'bf16', .*out_dtype takes"),
        ("out_format: mxfp8\nout_dtype: bf16", "3:12: out_dtype: .*no out_dtype with out_format"),
        ("out_format: fp8_row\nout_scale_layout: swizzled", "3:19: out_scale_layout: .*plain for fp8_row"),
        ("out_scale_layout: swizzled", "2:19: out_scale_layout: .*only with out_format"),
        ("op: quantize\nepilogue: relu", "3: epilogue: this key is for op gemm or grouped_gemm or moe"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_fault_names_its_place(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(f"format: mxfp8\n{text}\n")
    with pytest.raises(mxgen.SpecError, match=rf"bad\.yaml:{message}"):
        load_spec(tmp_path / "bad.yaml")


def test_spelling_and_pickles():
    spec = load_spec({"format": "mxfp8", "Epilogue": "SwiGLU-OAI", "Out-Format": "MXFP4", "interleaved": "yes"})
    assert (spec.epilogue, spec.interleaved, str(spec.quantized)) == ("swiglu_oai", True, "mxfp4 with plain scales")
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_no_text_of_the_expression_reaches_the_source():
    op = mxgen.load({"format": "mxfp8", "epilogue": "y * 1_2_5 + marker", "inputs": {"marker": "column"}})
    text = file_text(op.spec, TARGETS["sm_80"])
    assert "the matmul fuses the bias and the expression; no pass follows" in text
    assert not any(word in text + op.source("sm_80") for word in ("marker", "1_2_5"))


def operands():
    return mxgen.quantize(randn(5, 64), "mxfp8"), mxgen.quantize(randn(64, 64), "mxfp8")


def test_the_op_passes_on_what_the_spec_fixes():
    (a, w), inputs = operands(), {"x": randn(5, 32), "r": randn(5, 1)}
    options = {"epilogue": GATED["epilogue"], "inputs": inputs, "interleaved": True}
    op = mxgen.load(GATED | {"interleaved": True, "out_format": "nvfp4", "out_scale_layout": "swizzled"})
    expected = mxgen.gemm(a, w, out_format="nvfp4", out_scale_layout="swizzled", out_global_scale=2.0, **options)
    assert same(op(a, w, inputs=inputs, out_global_scale=2.0), expected)
    expected = mxgen.gemm(a, w, **options)
    assert mxgen.load(GATED | {"interleaved": True})(a, w, inputs=inputs, out=inputs["x"]) is inputs["x"]
    assert torch.equal(inputs["x"], expected)


def test_inputs_must_match_the_spec():
    (a, w), x, r = operands(), randn(5, 32), randn(5, 1)
    for spec, options, message in [
        (GATED, {}, r"inputs: got none, expected r \(a row\), x \(a matrix\) for spec"),
        (GATED, {"inputs": {"x": x, "q": r}}, "inputs: got x, q, expected"),
        (GATED, {"inputs": [x, r]}, "inputs: got list"),
        (GATED, {"inputs": {"x": r, "r": r}}, r"inputs\['x'\]: got shape \(5, 1\), expected \(5, 32\) for a matrix"),
        ({"format": "mxfp8"}, {"inputs": {"x": x}}, "inputs: got x, expected none"),
        ({"format": "mxfp8"}, {"out_global_scale": 1.0}, "has no out_format"),
    ]:
        with pytest.raises(mxgen.MxgenError, match=message):
            mxgen.load(spec)(a, w, **options)


def test_ops_compile_into_one_graph():
    first, second = mxgen.load(GATED | {"out_format": "mxfp8"}), mxgen.load(GATED)

    def layer(a, w, v, x, r):
        return second(first(a, w, inputs={"x": x, "r": r}), v, inputs={"r": r, "x": x})

    arguments = *operands(), mxgen.quantize(randn(64, 32), "mxfp8"), randn(5, 32), randn(5, 1)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), layer(*arguments))


@pytest.mark.parametrize("grouping", ["m", "n", "k"])
@pytest.mark.parametrize("more", [{}, {"out_format": "nvfp4"}], ids=["dense", "nvfp4"])
def test_check_takes_every_grouping(grouping, more):
    keys = {"op": "grouped_gemm", "grouping": grouping, "epilogue": "exp(y / 99) * r + x"}
    assert set(spec_check.run(mxgen.load(GATED | keys | more), CPU)) == {None}


def test_check_passes_right_kernels(device):
    assert set(spec_check.run(mxgen.load("fp8_block_swiglu_fp8"), device)) == {None}


@pytest.mark.parametrize("more", [{}, {"out_format": "mxfp8"}], ids=["dense", "mxfp8"])
def test_check_fails_another_epilogue(more):
    class Swapped(mxgen.op.Op):
        def __call__(self, *args, **options):
            return mxgen.op.Op(replace(self.spec, epilogue="silu(up) * gate * r + x"))(*args, **options)

    assert None not in spec_check.run(Swapped(load_spec(GATED | more)), CPU)


def test_tune_takes_the_bare_matmul():
    shapes = [parse_shape("16x512x512")]
    assert spec_tasks(load_spec("fp8_block_swiglu_fp8"), shapes) == spec_tasks(load_spec("fp8_block_bf16"), shapes)


@functools.cache
def listed(spec, target):
    return set(spec_kernels(spec, TARGETS[target]))


class Planned(Exception):
    """Ends a call once its problem is known."""


def problem_of(op, *args, **options):
    def stop(device, place, problem, *_):
        raise Planned(problem)

    with pytest.MonkeyPatch.context() as patch, emulated("sm_90"), pytest.raises(Planned) as caught:
        patch.setattr(call, "load", stop)
        patch.setattr(quantizing, "load", stop)
        op(*args, **options)
    return caught.value.args[0]


def blank(operand, *shape):
    """An operand whose values do not matter."""
    format, (*leading, rows, k) = operand.format, shape
    if format.scale is None:
        return torch.empty(shape, dtype=torch.bfloat16)
    data = torch.empty(*leading, rows, format.element.bytes_for(k), dtype=torch.uint8)
    dtype = torch.float32 if format.scale.bits == 32 else torch.uint8
    scale = torch.empty(*leading, *format.scale_shape(rows, k), dtype=dtype)
    scale = mxgen.swizzle_scales(scale) if operand.swizzled else scale
    return mxgen.QTensor(data, scale, format.name, scale_layout=operand.scale_layout)


@pytest.mark.parametrize(
    "spec", [*SHIPPED, load_spec(GATED | {"out_format": "nvfp4", "out_scale_layout": "swizzled"})], ids=lambda s: s.name
)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_call_launches_only_listed_kernels(spec, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def tensor(shape, dtype):
        return relaid(torch.empty(shape, dtype=dtype), pad=draw(0, 0, 1, -shape[-1] % 8), offset=draw(0, 0, 1))

    m, columns, k = draw(1, 5, 16, 40, 130, 256, 700, 2048), draw(1, 37, 96, 128, 200, 1024), draw(64, 204, 1024, 4096)
    grouped = spec.op == "grouped_gemm"
    a_stack, w_stack = ((), (draw(1, 3),)) if grouped else draw(((), ()), ((), ()), ((2,), ()), ((2,), (2,)))
    args = [blank(spec.a, *a_stack, m, k), blank(spec.b, *w_stack, columns * (1 + spec.gated), k)]
    args += [torch.full(w_stack, m, dtype=torch.int32)] * grouped
    shapes = {"matrix": (*a_stack, m, columns), "row": (*a_stack, m, 1)}
    inputs = {name: tensor(shapes[kind], draw(torch.bfloat16, torch.float32)) for name, kind in spec.epilogue_inputs}
    options = {"inputs": inputs}
    if spec.quantized is None:
        out = options["out"] = tensor(shapes["matrix"], DTYPES[spec.out.name])
        inputs |= {name: out for name, kind in spec.epilogue_inputs if kind == "matrix" and draw(False, True)}
    elif spec.quantized.format_name == "nvfp4":
        options["out_global_scale"] = draw(None, 1.0)
    problem = problem_of(mxgen.load(spec), *args, **options)
    for target in ("sm_90", "sm_100"):
        machine = Machine(TARGETS[target], draw(78, 132))
        for config in candidates(problem, machine)[:4]:
            missing = set(plan_gemm(problem, machine, config).kernels) - listed(spec, target)
            assert {kernel.name for kernel in missing} == set()


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("sm_100", {"epilogue": "gelu(y) * r + x"}),
        ("sm_100", {"interleaved": True, "out_format": "nvfp4", "out_scale_layout": "swizzled"}),
        ("sm_120", {"out_format": "fp8_1x128", "inputs": {"r": "scalar", "x": "column"}}),
        ("sm_120", {"op": "grouped_gemm", "grouping": "k", "out_format": "fp8_128x128"}),
    ],
)
def test_a_trial_runs_and_judges_the_kernels_of_an_epilogue(target, keys):
    machine = Machine(TARGETS[target], 4)
    variants = call_variants(resized(large_problem(load_spec(GATED | keys), machine.target), 300, 512, 8192))
    for problem in variants:
        for config in candidates(problem, machine)[:4]:
            tried = gemm_trial(problem, machine, config).program.kernels
            assert set(plan_gemm(problem, machine, config).kernels) <= set(tried)
    for problem in (variants[0], variants[-1]):
        trial = gemm_trial(problem, machine, min(candidates(problem, machine), key=lambda config: config.m * config.n))
        contents, judge = trial.setup()
        memory = {name: np.frombuffer(data, np.uint8).copy() for name, data in contents.items()}
        assert judge(memory) is not None
        EmulatorRig().load(trial.program, memory)()
        assert judge(memory) is None
        for name in memory.keys() & {"out", "out_scale"}:
            damaged = memory[name].copy()
            damaged[:4] ^= 0x22
            assert judge(memory | {name: damaged}) is not None
