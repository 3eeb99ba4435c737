"""The NVRTC that is installed compiles every kind of kernel for every target. CI repeats this with the oldest NVRTC."""

import functools
import re

import pytest

from mxgen import resources
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.compiler.nvrtc import supported_archs
from mxgen.formats import PRESETS
from mxgen.plan.cast.repack import plan_repack
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.select import plan_gemm, possible_configs
from mxgen.plan.moe.select import plan_moe
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.plan.variants import large_layer, large_problem, spec_kernels
from mxgen.spec import find_specs, load_spec
from mxgen.targets import TARGETS, Machine
from tests.support.listing import listed_kernels

NOT_FROM_A_SPEC = {"base.cu.j2", "cast/quantize.cu.j2", "moe/rows.cu.j2", "bench/read.cu.j2"}
WITH_EVERY_PASS = ("e2m1_e8m0_16_bf16", "mx_fp4_bf16")  # between them, the templates that no large call has


def shipped_kernels(target):
    """Kernels of the shipped specs, each matmul with its family: one config of each family, then passes and casts."""
    machine = Machine.typical(target)
    specs = find_specs([str(resources.SPECS)])[0]
    templates = set()
    for spec in specs:
        if spec.is_matmul:
            problem = large_problem(spec, target)
            configs = [config for tier in possible_configs(problem, machine) for config in tier]
            for family, config in {config.family: config for config in reversed(configs)}.items():
                yield from ((family, kernel) for kernel in plan_gemm(problem, machine, config).kernels)
        else:
            yield from ((None, kernel) for kernel in spec_kernels(spec, target, main_only=True))
    others = [kernel for name in WITH_EVERY_PASS for kernel in listed_kernels(load_spec(name), target)]
    others += plan_moe(large_layer(load_spec("moe_mxfp4")).with_rows(2), machine).kernels
    anywhere = Pointer(Buffer("scales", 1024))
    add_swizzle(swizzling := Program(machine), PlainScales(View(anywhere, 0, 4, 1), 1, 128, 4), anywhere)
    others += swizzling.kernels
    for kernel in others:
        if kernel.template not in templates:
            templates.add(kernel.template)
            yield None, kernel
    weight = PlacedOperand.dense("q", PRESETS["mxfp4"], 128, 128)  # specs repack only on Hopper
    yield from ((None, kernel) for kernel in plan_repack(weight, Pointer(Buffer("out", 1024)), machine).kernels)


def instructions(source):
    """Those of the inline PTX, with all their qualifiers but the shape."""
    text = " ".join(re.findall(r'"(.*?)"', source))
    return set(re.findall(r"\b[a-z]\w+(?:\.\w[\w:]*)+", re.sub(r"\.m\d+n\d+k\d+", "", text)))


@functools.cache
def sample(target):
    """Few kernels that between them have every family, template and instruction; and those."""
    sources, covered = {}, set()
    for family, kernel in shipped_kernels(target):
        source = render(kernel)
        features = {family, kernel.template, *instructions(source)}
        if not features <= covered:
            sources[kernel.name] = source
            covered |= features
    return sources, covered


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.delenv("MXGEN_PORTABLE", raising=False)


def test_the_samples_have_every_family_and_template():
    covered = set().union(*(sample(TARGETS[name])[1] for name in ("sm_90", "sm_100", "sm_120")))
    kernels = [path for path in resources.TEMPLATES.rglob("*.j2") if "{% extends" in path.read_text(encoding="utf-8")]
    templates = {path.relative_to(resources.TEMPLATES).as_posix() for path in kernels} - NOT_FROM_A_SPEC
    assert {*FAMILIES, *templates} - covered == set()


@pytest.mark.parametrize("name", TARGETS)
def test_the_sample_compiles_cleanly(name):
    target = TARGETS[name]
    if int(name.removeprefix("sm_")) not in supported_archs():
        pytest.skip(f"{name} came after this NVRTC")
    sources, _ = sample(target)
    binaries = {kernel: compile_source(source, target.arch) for kernel, source in sources.items()}
    found = {kernel: (binary.entries, binary.spill_bytes, binary.notes) for kernel, binary in binaries.items()}
    assert found and found == {kernel: ([kernel], 0, []) for kernel in sources}
