"""The scale search: what the reference chooses, and that the kernels and the CPU path choose the same."""

from functools import partial

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import E4M3, get_format
from mxgen.op import select_kernels
from mxgen.ops import chunks
from mxgen.ops.dispatch import device_for
from mxgen.ops.qtensor import to_numpy
from mxgen.reference.codes import nearest
from mxgen.reference.quantized import scale_values
from mxgen.spec import load_spec
from mxgen.targets import TARGETS
from tests.conftest import DISTINCT_TARGETS
from tests.support.casting import (
    ON_GPU,
    assert_cast_of,
    check_quantize,
    floats,
    nan_scales,
    poisoned_outputs,  # noqa: F401
    sample,
)
from tests.support.watching import watching

FORMATS = ["nvfp4", "mxfp4", "e2m3_fp32_64", "fp8_1x128"]
FORMATS += ["mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "e3m4_e4m3_128"] * ON_GPU

check_search = partial(check_quantize, scale_search=True)


def weights(*shape):
    """Over twelve binades, and a few zeros."""
    rng = np.random.default_rng(1)
    return torch.from_numpy(2.0 ** rng.uniform(-6, 6, shape) * (rng.random(shape) > 0.1)).float()


def group_errors(values, x, importance, group):
    return ((values - x) ** 2 * importance).reshape(len(x), -1, group).sum(-1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "e2m3_fp32_64"])
def test_the_reference_finds_the_best_of_the_documented_scales(name, weighted):
    """In float64, from the documented list alone."""
    format, x = get_format(name), floats(sample((64, 256), torch.float32))
    importance = weights(256).numpy() if weighted else None
    plain, q = reference.quantize(x, name), reference.quantize(x, name, scale_search=True, importance=importance)
    errors = partial(group_errors, x=x, importance=importance if weighted else 1, group=format.group_k)

    wanted = np.abs(x.astype(np.float64)).reshape(64, -1, format.group_k).max(-1) / format.element.max
    scales = [wanted * sixteenths / 16 for sixteenths in range(12, 27)]
    if name.startswith("mx"):
        scales = [scale_values(plain) * factor for factor in (0.5, 1, 2)]
    elif name == "nvfp4":
        scales = [nearest(np.maximum(each / q.global_scale, 2**-6), E4M3) * q.global_scale for each in scales]
    steps = [each.repeat(format.group_k, -1) for each in scales]
    least = np.min([errors(nearest(x / step, format.element) * step) for step in steps], 0)

    np.testing.assert_allclose(errors(reference.dequantize(q)), least, rtol=1e-4)
    assert least.sum() < errors(reference.dequantize(plain)).sum() and q.global_scale == plain.global_scale


def test_known_choices(device):
    x = torch.zeros(3, 32)
    x[0, :2] = torch.tensor([7.9, 4.0])  # saturates at 6 under the usual scale
    x[1, :2] = torch.tensor([4.0, 2.0])  # exact under two scales, so the usual one stays
    x[2, :2] = torch.tensor([4.0, 0.25])  # the second is lost unless the first saturates
    importance = torch.ones(32)
    importance[1] = 100
    for given, last in ((None, [4, 0]), (importance.to(device), [3, 0.25])):
        q = check_search(x.to(device), "mxfp4", "plain", importance=given)
        assert mxgen.dequantize(q)[:, :2].tolist() == [[8, 4], [4, 2], last]
        assert to_numpy(q.scale)[1] == 127


@pytest.mark.parametrize("format", ["nvfp4", "e2m1_e4m3_128"])
def test_errors_that_differ_only_by_rounding(device, format):
    """Scales of 1 and 1.5 give these the same values, so the order of the fp32 operations decides."""
    rng = np.random.default_rng(0)
    x = rng.choice([0, 1.5, 3, 6], (256, 256)) + rng.uniform(-0.1, 0.1, (256, 256))
    x[:, ::16] = 6
    x, importance = torch.from_numpy(x).float().to(device), weights(256).to(device) + 8
    q = check_search(x, format, "plain", importance=importance, global_scale=1.0)
    assert set(reference.decode(to_numpy(q.scale), E4M3).ravel()) == {1, 1.5}


@pytest.mark.parametrize("format", FORMATS)
def test_ragged_shapes_and_any_strides(device, format):
    for x in (sample((9, 523), specials=True), sample((1, 1)), sample((77,)), sample((4, 256))[:, ::2]):
        x, k = x.to(device), x.shape[-1]
        for importance in (None, weights(k + 1).to(device)[1:], weights(2 * k).to(device)[::2]):
            check_search(x, format, "plain", importance=importance)
    assert check_search(x[:0], format, importance=importance).shape == (0, 128)


@pytest.mark.parametrize("format", FORMATS if ON_GPU else ["nvfp4", "fp8_1x128"])
def test_column_wise(device, format):
    """One whole tile, and edges both ways."""
    x = sample((150, 130), specials=True).to(device).T
    with watching() as launches:
        check_search(x, format, "plain", importance=weights(150).to(device))
    assert "search" in launches[-1].kernel.name and "tiles" in launches[-1].kernel.name


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.float16), ("mxfp8", torch.float32)])
def test_on_every_target(every_device, format, dtype):
    x, options = sample((5, 144), dtype, specials=True), {"global_scale": 0.37} if format == "nvfp4" else {}
    check_search(x.to(every_device), format, importance=weights(144).to(every_device), **options)


def test_stacks_have_one_importance_or_one_for_each_matrix(device):
    x = sample((2, 3, 5, 48)).to(device)
    for view in (x, x.transpose(0, 1), x.mT.contiguous().mT, x[:1, :1]):
        for importance in (weights(48), weights(*view.shape[:2], 48)):
            for global_scale in (None, "per_matrix"):
                check_search(view, "nvfp4", "plain", importance=importance.to(device), global_scale=global_scale)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_nan_and_inf_are_as_without_a_search(device, format):
    x = torch.zeros(4, 128, dtype=torch.bfloat16, device=device)
    x[1], x[2, 3], x[3, 40] = -0.0, float("nan"), float("inf")
    assert_cast_of(mxgen.quantize(x, format, scale_search=True), floats(x))
    x = sample((4, 128)).to(device)
    assert_cast_of(mxgen.quantize(x, format, scale_search=True, importance=x.new_zeros(128).float()), floats(x))


@pytest.mark.parametrize("format", FORMATS)
def test_the_ends_of_fp32(device, format):
    """Candidates, errors and weights that overflow or are subnormal."""
    exponents = torch.tensor([-149, -140, -127, -126, -120, -64, 0, 64, 120, 126, 127.0])
    x = (torch.rand(11, 128, generator=torch.Generator().manual_seed(0)) * 4 - 2) * 2 ** exponents[:, None]
    global_scales = (None, torch.zeros((), device=device), 1e-30) if get_format(format).scale == E4M3 else (None,)
    for global_scale in global_scales:
        for size in (2.0**-140, 1, 2.0**121):
            importance = (weights(128) * size).to(device)
            check_search(x.bfloat16().to(device), format, "plain", importance=importance, global_scale=global_scale)


def test_a_search_starts_from_the_scale_rounding_and_takes_offsets(device):
    x, offs = sample((40, 96)).to(device), torch.tensor([7, 40], dtype=torch.int32, device=device)
    options = {"scale_rounding": "ceil", "scale_search": True, "importance": weights(96).to(device)}
    q = mxgen.quantize(x, "mxfp4", scale_layout="swizzled", offs=offs, **options)
    assert q.scale_layout == "grouped"
    assert_cast_of(q, floats(x), **options)


@pytest.mark.parametrize("format", ["nvfp4", "e2m3_fp32_64"])
def test_the_cpu_path_in_small_chunks(monkeypatch, format):
    monkeypatch.setattr(chunks, "ELEMENTS", 100)
    x = sample((2, 3, 200), specials=True)
    for importance in (None, weights(200), weights(2, 200)):
        check_search(x, format, importance=importance)


@pytest.mark.parametrize("value", [-1e-30, float("nan"), float("inf")])
def test_a_bad_importance_is_named_on_the_cpu(value):
    importance = torch.ones(64)
    importance[40] = value
    for quantize in (mxgen.quantize, reference.quantize):
        with pytest.raises(mxgen.ArgumentError, match=r"importance: got \S+ at \[40\], expected finite values"):
            quantize(torch.ones(2, 64), "mxfp4", scale_search=True, importance=importance)


@pytest.mark.parametrize("value", [-1e-30, float("nan"), float("inf")])
def test_a_bad_importance_makes_its_groups_nan_in_a_kernel(device, value):
    importance = torch.ones(96, device=device)
    importance[50] = value
    for x in (sample((3, 96)), torch.zeros(3, 96, dtype=torch.bfloat16)):
        q = mxgen.quantize(x.to(device), "mxfp4", scale_search=True, importance=importance)
        assert nan_scales(q).tolist() == [[False, True, False]] * 3
        x[:, 50] = float("nan")
        assert_cast_of(q, floats(x), scale_search=True)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8_row", {}, "scale_search: got True, expected False: fp8_row"),
        ("fp8_tensor", {}, "scale_search: got True, expected False: fp8_tensor"),
        ("fp8_128x128", {}, "scale_search: got True, expected False: fp8_128x128"),
        ("nvfp4", {"scale_search": 1}, "scale_search: got 1, expected True or False"),
        ("nvfp4", {"scale_search": None}, "scale_search: got None, expected True or False"),
        ("nvfp4", {"scale_search": False, "importance": torch.ones(64)}, "importance: .* without scale_search"),
        ("nvfp4", {"seed": 0}, "seed: .* with scale_search"),
        ("nvfp4", {"hadamard": 0}, "hadamard: .* with scale_search"),
        ("nvfp4", {"square_blocks": True}, "square_blocks: .* with scale_search"),
        ("nvfp4", {"importance": torch.ones(())}, r"importance: got shape \(\), expected \(64,\), or \(2, 64\)"),
        ("nvfp4", {"importance": torch.ones(63)}, r"importance: got shape \(63,\)"),
        ("nvfp4", {"importance": torch.ones(1, 64)}, r"importance: got shape \(1, 64\)"),
        ("nvfp4", {"importance": torch.ones(2, 3, 64)}, r"importance: got shape \(2, 3, 64\)"),
    ],
)
def test_bad_options_are_named(format, options, message):
    for quantize in (mxgen.quantize, reference.quantize):
        with pytest.raises(mxgen.MxgenError, match=message):
            quantize(torch.ones(2, 3, 64), format, **{"scale_search": True} | options)


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        ([1.0] * 64, "got list"),
        (torch.ones(64).double(), "got torch.float64"),
        (torch.ones(64).to_sparse(), "got the layout"),
        (torch.ones(64, device="meta"), "got a tensor on meta"),
    ],
)
def test_importance_is_a_dense_fp32_tensor_with_the_data(importance, message):
    with pytest.raises(mxgen.MxgenError, match=f"importance: {message}"):
        mxgen.quantize(torch.ones(3, 64), "nvfp4", scale_search=True, importance=importance)


def test_compiles_once_for_all_shapes(device):
    def cast(x, importance):
        return mxgen.quantize(x, "nvfp4", scale_search=True, importance=importance)

    torch.compiler.reset()
    compiled = torch.compile(cast, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    for stance, shape in (("default", (2, 5, 160)), ("fail_on_recompile", (3, 7, 288))):
        x, importance = sample(shape).to(device), weights(shape[0], shape[2]).to(device).requires_grad_()
        with torch.compiler.set_stance(stance):
            assert_cast_of(compiled(x, importance), floats(x), scale_search=True, importance=importance.detach())
    arguments = x, None, None, importance.detach(), "nvfp4", None, "plain", 0, True
    torch.library.opcheck(torch.ops.mxgen.quantize_with_search.default, arguments)


SPEC = {"op": "quantize", "format": "nvfp4", "in_dtype": "bf16", "scale_search": True}


def test_a_spec_searches_with_the_kernels_that_it_lists(device):
    op, x, importance = mxgen.load(SPEC), sample((9, 80)).to(device), weights(80).to(device)
    with watching() as launches:
        for view in (x, x.T.contiguous().T):
            assert_cast_of(op(view, importance=importance), floats(x), scale_search=True, importance=importance)
    assert {launch.kernel.name for launch in launches} == set(op.kernels(device_for(device).machine.target.name))
    with pytest.raises(mxgen.ArgumentError, match=r"importance: .* without scale_search"):
        mxgen.load(SPEC | {"scale_search": False})(x, importance=importance)


@pytest.mark.parametrize("keys", [{"format": "fp8_row"}, {"prologue": "swiglu"}, {"scale_search": "mse"}])
def test_a_spec_that_cannot_search_names_the_key(keys):
    with pytest.raises(mxgen.SpecError, match="scale_search: got"):
        mxgen.load(SPEC | keys)


@pytest.mark.parametrize("target", DISTINCT_TARGETS)
def test_the_fullest_kernel_does_not_spill(target):
    """It is the tile kernel, from fp32."""
    kernel = select_kernels(load_spec(SPEC | {"in_dtype": "fp32"}), target)[-1]
    binary = compile_source(render(kernel), TARGETS[target].arch)
    assert "search" in kernel.name and (binary.spill_bytes, binary.stack_bytes, binary.notes) == (0, 0, [])


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_follows_its_inputs_at_a_real_size(format):
    """Capture fails on any synchronisation. Among this many groups, some have two errors within a rounding."""
    x, importance = torch.zeros(2048, 4096, device="cuda", dtype=torch.bfloat16), torch.ones(4096, device="cuda")
    mxgen.quantize(x, format, scale_search=True, importance=importance)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = mxgen.quantize(x, format, scale_search=True, importance=importance)
    x.copy_(sample(x.shape))
    importance.copy_(weights(4096))
    graph.replay()
    assert_cast_of(q, floats(x), scale_search=True, importance=importance)
