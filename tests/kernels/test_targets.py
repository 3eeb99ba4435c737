"""What docs/gpus.md says of each target is so: the table, the machine code, shared memory, and the emulator."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from mxgen import support
from mxgen.codegen import render
from mxgen.compiler import compile_source, disassemble
from mxgen.compiler.nvrtc import supported_archs
from mxgen.formats import BF16, PRESETS, SCALE_LAYOUTS, get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.select import possible_configs
from mxgen.plan.variants import dequantize_kernels, gemm_kernels, quantize_kernels
from mxgen.targets import TARGETS, Machine
from tests.emulator import emulated
from tests.kernels.test_mma import check, operand
from tests.support.listing import SOAKED_TARGETS, assert_shipped_kernels_fit

ROOT = Path(__file__).parents[2]
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)

_TENSOR_MEMORY = ["UTMALDG", "UTCBAR", "LDTM"]
MACHINE_CODE = {
    "mma.sync f16": [r"HMMA\.16816\.F32 "],
    "mma.sync bf16": [r"HMMA\.16816\.F32\.BF16"],
    "mma.sync e4m3": [r"QMMA\.16832\.F32\.E4M3\.E4M3"],
    "mma.sync mxf8f6f4": [r"QMMA\.SF\.16832\.F32\.E\dM\d\.E\dM\d\.E8"],
    "mma.sync mxf4": [r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.E8"],
    "mma.sync mxf4nvf4": [r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"],
    "wgmma bf16": [r"HGMMA\.64x\d+x16\.F32\.BF16", "UTMALDG"],
    "wgmma e4m3": [r"QGMMA\.64x\d+x32\.F32\.E4M3", "UTMALDG"],
    "tcgen05.mma f8f6f4": ["UTCQMMA", *_TENSOR_MEMORY],
    "tcgen05.mma mxf8f6f4": ["UTCQMMA", "UTCCP", *_TENSOR_MEMORY],
    "tcgen05.mma mxf4": ["UTCOMMA ", "UTCCP", *_TENSOR_MEMORY],
    "tcgen05.mma mxf4nvf4": [r"UTCOMMA\.(4X|BLOCK16)", "UTCCP", *_TENSOR_MEMORY],
    "cvt": [r"F2FP\.SATFINITE\.E\dM\d\.F32"],
}
BLACKWELL_ONLY = re.compile(r'"[^"\n]*(tcgen05|block_scale|(e2m1|e2m3|e3m2|ue8m0)x\d)')


def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs/gpus.md").read_text(encoding="utf-8")
    is_current = f"\n\n{support.support_table()}\n" in page
    assert is_current, "replace the table with the output of: python -m mxgen.support"
    assert "compiled and emulated, never run on hardware" in page


@each_target
def test_the_machine_code_has_each_instruction_of_the_table(target):
    if int(target.name.removeprefix("sm_")) not in supported_archs():
        pytest.skip("needs a later NVRTC")
    kernels = {name: kernel for row in support.rows_for(target).values() for name, kernel in row.items()}
    kernels.pop("software", None)
    assert len(kernels) >= 2
    for instruction, kernel in kernels.items():
        binary = compile_source(render(kernel), target.arch)
        code = disassemble(binary.cubin)
        assert [opcode for opcode in MACHINE_CODE[instruction] if not re.search(opcode, code)] == [], kernel.name
        assert (binary.spill_bytes, binary.notes) == (0, []), kernel.name


@pytest.mark.parametrize(("a", "w", "grouping"), [("fp8_1x128", "fp8_1x128", "n"), ("nvfp4", "nvfp4", "m")])
def test_the_fullest_tcgen05_kernels_do_not_spill(a, w, grouping):
    swizzled, target = get_format(a).can_swizzle, TARGETS["sm_100"]
    problem = example_problem(
        get_format(a),
        get_format(w),
        512,
        512,
        512,
        a_layout=SCALE_LAYOUTS[swizzled],
        w_layout=SCALE_LAYOUTS[swizzled],
        grouping=grouping,
    )
    *_, kernel = (each for each in gemm_kernels(problem, Machine.typical(target)) if "tcgen05" in each.name)
    binary = compile_source(render(kernel), target.arch)
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
    assert ("UBLKCP" in disassemble(binary.cubin)) == swizzled


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in SOAKED_TARGETS])
def test_every_kernel_of_every_shipped_spec_fits(target):
    assert_shipped_kernels_fit(TARGETS[target])


@each_target
def test_every_family_runs_in_the_emulator(target):
    machine, tried = Machine(target, 2), set()
    with emulated(target, machine.sms) as place:
        for a, w in [("mxfp4", "mxfp4"), ("fp8_row", "fp8_row"), ("bf16", "nvfp4")]:
            problem = example_problem(get_format(a), get_format(w), 4096, 4096, 4096)
            for config in (config for tier in possible_configs(problem, machine) for config in tier):
                if config.family not in tried:
                    tried.add(config.family)
                    check(place, replace(config, split_k=1), operand(a, 9, 320), operand(w, 41, 320))
    problems = [example_problem(get_format(a), get_format(w), 4096, 4096, 4096) for a, w in support.MATMULS]
    assert tried == {name for name, family in FAMILIES.items() if any(family.serves(p, machine) for p in problems)}


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp6_e2m3", "nvfp4"])
def test_kernels_that_are_never_proved_use_nothing_new_in_blackwell(target, name):
    format, native = PRESETS[name], Machine.typical(TARGETS[target])
    portable = replace(native, portable=True)

    def cast(machine):
        return quantize_kernels(
            format,
            source=BF16,
            scale_layout="swizzled",
            scale_rounding=None,
            prologue=None,
            machine=machine,
            main_only=True,
        )

    def any_new(kernels):
        return any(BLACKWELL_ONLY.search(render(kernel)) for kernel in kernels)

    problem = example_problem(format, format, 4096, 4096, 4096)
    assert any_new(gemm_kernels(problem, native)) and any_new(cast(native)) == (format.element.bits < 8)
    assert not any_new([*gemm_kernels(problem, portable), *cast(portable)])
    assert not any_new(dequantize_kernels(format, out=BF16, scale_layout="swizzled", machine=native))
