"""Layers that repack their scales behave as those that do not."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

import mxgen
from mxgen.nn import Linear, convert
from mxgen.nn.repacked_scales import RepackedScales
from mxgen.nn.repacking import COMPILED, should_repack
from tests.emulator import emulated
from tests.support.tiny_models import causal_model, distance, values

N, K = 72, 256


@pytest.fixture(autouse=True)
def nothing_compiled():
    COMPILED.clear()
    yield
    if COMPILED:
        torch.compiler.reset()


@pytest.fixture
def x(hopper):
    return torch.randn(4, K, generator=torch.Generator().manual_seed(1)).bfloat16().to(hopper)


def dense(seed):
    """Its blocks have different scales."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-2, 3, (N, K // 32), generator=generator)
    return (torch.randn(N, K, generator=generator) * sizes.repeat_interleave(32, 1)).bfloat16()


def weight(x, seed):
    return mxgen.quantize(dense(seed).to(x.device), "mxfp4")


def fresh(x, seed=0):
    return Linear.from_qtensor(weight(x, seed), activation="fp8_row")


def warm(x, seed=0):
    layer = fresh(x, seed)
    layer(x)
    assert is_repacked(layer)
    return layer


def is_repacked(module, name="weight"):
    scales = module._parameters[f"{name}_scale"]
    return isinstance(scales, RepackedScales) and scales.stored is None


def bits(tensor):
    return tensor.view(torch.uint8).cpu()


def assert_product(y, x, seed):
    a = values(mxgen.quantize(x.detach(), "fp8_row"))
    assert distance(y, a @ values(weight(x, seed)).T) < 2**-8


def test_only_the_measured_wins_repack(hopper, monkeypatch):
    wins = [
        ("mxfp4", True, None, "exact"),
        ("mxfp4", False, "fp8_1x128", "exact"),
        ("mxfp4", False, "mxfp8", "fast"),
        ("nvfp4", False, "fp8_row", "fp8"),
    ]
    others = [
        ("mxfp4", False, None, "fast"),
        ("mxfp4", False, "mxfp8", "exact"),
        ("nvfp4", True, "fp8_row", "fast"),
        ("mxfp8", True, "fp8_row", "fp8"),
    ]
    assert [case for case in wins + others if should_repack(*case, hopper)] == wins
    for target in ("sm_89", "sm_100", "sm_120"):
        with emulated(target) as place:
            assert not should_repack(*wins[0], place)
    monkeypatch.setenv("MXGEN_REPACK", "0")
    assert not should_repack(*wins[0], hopper)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_call_repacks_and_keeps_no_second_copy(x, mode):
    layer = fresh(x)
    stored = StorageWeakRef(layer.weight_scale.untyped_storage())
    with mode():
        assert_product(layer(x), x, 0)
    assert (layer.weight.shape, layer.weight.scale_layout, layer.weight_scale.shape) == ((N, K), "plain", (N, K // 32))
    assert is_repacked(layer) and stored.expired()
    with mode():
        assert torch.equal(bits(layer.state_dict()["weight_scale"]), bits(weight(x, 0).scale))
        assert_product(layer(x), x, 0)
    assert is_repacked(layer)


@pytest.mark.parametrize("hold", [Linear.state_dict, lambda layer: layer.weight, lambda layer: layer.weight_scale])
def test_scales_that_something_else_holds_stay_stored(x, hold):
    layer = fresh(x)
    held, address = hold(layer), layer.weight_scale.data_ptr()
    layer(x)
    del held
    layer.load_state_dict({"weight": weight(x, 1)})
    assert_product(layer(x), x, 1)
    assert type(layer.weight_scale) is torch.nn.Parameter and layer.weight_scale.data_ptr() == address


def test_what_is_saved_or_copied_is_the_stored_layout(x, tmp_path):
    layer, twin = warm(x), fresh(x)
    for name, module in (("warm", layer), ("fresh", twin)):
        save_file(module.state_dict(), tmp_path / name)
    assert (tmp_path / "warm").read_bytes() == (tmp_path / "fresh").read_bytes()
    for keep_vars in (False, True):
        buffer = io.BytesIO()
        torch.save(layer.state_dict(keep_vars=keep_vars), buffer)
        buffer.seek(0)
        torch.testing.assert_close(torch.load(buffer, weights_only=True), twin.state_dict(), rtol=0, atol=0)
    assert b"repack" not in pickle.dumps((layer, layer.weight)).lower()
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(other.weight_scale) is torch.nn.Parameter
        assert_product(other(x), x, 0)
        assert is_repacked(other)
    torch.save(layer.weight, tmp_path / "weight")
    for q in (layer.weight, copy.deepcopy(layer.weight), torch.load(tmp_path / "weight", weights_only=False)):
        assert torch.equal(values(q[8:24, 64:]), values(twin.weight)[8:24, 64:])
    assert torch.equal(Linear.from_qtensor(layer.weight[:8]).weight_scale, twin.weight_scale[:8])


def in_shards(layer, source):
    for key in ("weight_scale", "weight_data"):
        layer.load_state_dict({key: source.state_dict()[key]}, strict=False)


def through_state_dict(layer, source):
    for key, entry in layer.state_dict().items():
        entry.copy_(source.state_dict()[key])


def through_parameters(layer, source):
    for mine, theirs in zip(layer.parameters(), source.parameters(), strict=True):
        mine.copy_(theirs)


def through_rows_of_data(layer, source):
    for mine, theirs in zip(layer.parameters(), source.parameters(), strict=True):
        torch.add(theirs[8:], 0, out=mine.data.split([8, N - 8])[1])
        mine[:8].copy_(theirs[:8])


def through_weight(layer, source):
    layer.weight.data.view(torch.uint8).copy_(source.weight_data)
    layer.weight.scale.copy_(source.weight.scale)


def in_inference_mode(layer, source):
    with torch.inference_mode():
        through_rows_of_data(layer, source)


LOADS = {
    "parts": lambda layer, source: layer.load_state_dict(source.state_dict()),
    "shards": in_shards,
    "qtensor": lambda layer, source: layer.load_state_dict({"weight": source.weight}),
    "repacked": lambda layer, source: layer.load_state_dict({"weight": source.weight.repack()}),
    "dense": lambda layer, _: layer.load_state_dict({"weight": dense(1)}),
}
WRITES = {
    write.__name__: write
    for write in (through_state_dict, through_parameters, through_rows_of_data, through_weight, in_inference_mode)
}
each_change = pytest.mark.parametrize("change", LOADS | WRITES)


@each_change
def test_new_weights_reach_the_memory_that_a_graph_reads(x, change):
    layer = warm(x)
    read = layer._qtensor("weight")
    (LOADS | WRITES)[change](layer, warm(x, 1))
    expected = weight(x, 1).repack()
    assert torch.equal(bits(read.scale), bits(expected.scale)) and torch.equal(bits(read.data), bits(expected.data))
    assert is_repacked(layer) == (change in LOADS)
    assert_product(layer(x), x, 1)
    assert is_repacked(layer) and layer._qtensor("weight").scale.data_ptr() == read.scale.data_ptr()


def test_an_alias_stays_live_across_calls_and_loads_even_for_writes_that_torch_cannot_see(x):
    layer, other = warm(x), fresh(x, 1)
    state = layer.state_dict()
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(state["weight_scale"], other.weight_scale)
    for key, value in fresh(x, 2).state_dict().items():
        state[key].untyped_storage().copy_(value.untyped_storage())
    assert_product(layer(x), x, 2)
    del state
    assert_product(layer(x), x, 2)
    assert is_repacked(layer)


def test_assigning_and_moving(x):
    layer = warm(x)
    address = layer._qtensor("weight").scale.data_ptr()
    layer.to(x.device).half()
    assert is_repacked(layer) and layer._qtensor("weight").scale.data_ptr() == address
    layer.load_state_dict(warm(x, 1).state_dict(), assign=True)
    assert_product(layer(x), x, 1)
    assert is_repacked(layer)
    before = layer.weight
    layer.to_empty(device=x.device).load_state_dict({"weight": weight(x, 2)})
    assert torch.equal(values(before), values(weight(x, 1)))
    del before
    assert_product(layer(x), x, 2)
    assert is_repacked(layer)
    for mine, theirs in zip(layer.parameters(), fresh(x, 3).parameters(), strict=True):
        mine.data = theirs.data
    assert_product(layer(x), x, 3)
    assert torch.equal(layer.cpu().state_dict()["weight_scale"], bits(weight(x, 3).scale))
    assert warm(x).to("meta").weight_scale.is_meta


def test_gradients_survive_a_save_between_the_passes(x):
    layer, x = warm(x), x.requires_grad_()
    y = layer(x)
    layer.state_dict()
    layer(x)
    y.backward(y.detach())
    assert distance(x.grad, y.detach().float() @ values(weight(x.detach(), 0))) < 2**-7


def test_first_calls_and_saves_from_several_threads(x):
    layer, expected = fresh(x), bits(weight(x, 0).scale)

    def work(_):
        y = layer(x)
        assert torch.equal(layer.state_dict()["weight_scale"].cpu(), expected)
        return y

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    for y in results:
        assert_product(y, x, 0)


@pytest.mark.parametrize("build", [fresh, warm])
def test_compiled_before_and_after_the_first_call(x, build):
    torch.compiler.reset()
    layer, x = build(x), x.requires_grad_()
    dynamic = not torch.__version__.startswith("2.11")  # its Dynamo fails on a size that is constant inside a Function
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    y = compiled(x)
    y.backward(y.detach())
    assert distance(x.grad, y.detach().float() @ values(weight(x.detach(), 0))) < 2**-7
    layer(x)
    layer.load_state_dict({"weight": weight(x, 1)})
    assert_product(compiled(x), x, 1)
    assert is_repacked(layer) == (build is warm)
    state = layer.state_dict()
    for key, value in fresh(x, 2).state_dict().items():
        state[key].untyped_storage().copy_(value.untyped_storage())
    assert_product(compiled(x), x, 2)


@pytest.mark.parametrize("strict", [False, True])
def test_export(x, strict):
    assert_product(torch.export.export(warm(x), (x,), strict=strict).module()(x), x, 0)


@pytest.mark.parametrize("whole_block", [False, True])
def test_offloading_after_a_call(x, whole_block):
    accelerate = pytest.importorskip("accelerate")
    model = torch.nn.Sequential(warm(x))
    accelerate.cpu_offload(model, x.device, preload_module_classes=["Sequential"] * whole_block)
    for _ in range(2):
        assert_product(model(x), x, 0)
        assert model[0].weight_scale.is_meta


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older versions cannot shard integers")
def test_wrapping_for_data_parallelism_after_a_call(x, tmp_path):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(
        "nccl" if x.is_cuda else "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        ddp, fsdp = (torch.nn.Sequential(warm(x), torch.nn.Linear(N, 8).to(x)) for _ in range(2))
        dist.broadcast(ddp[0].weight_scale, 0)
        dist.broadcast(ddp[0].weight_scale.data, 0)
        torch.nn.parallel.DistributedDataParallel(ddp)(x).sum().backward()
        fully_shard(fsdp[0], mesh=dist.init_device_mesh(x.device.type, (1,)))
        for model in (ddp, fsdp, fsdp):
            assert_product(model[0](x), x, 0)
        assert torch.equal(fsdp[0].state_dict()["weight_scale"].full_tensor().cpu(), bits(weight(x, 0).scale))
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def test_a_fused_mlp_keeps_gate_and_up_joined(hopper):
    mlp = convert(causal_model().model.layers[0].mlp, "mxfp4", "fp8_row", fuse_mlp=True)
    x = torch.randn(4, 64).bfloat16()
    expected = copy.deepcopy(mlp).to(hopper)
    held = expected.state_dict()
    y = mlp.to(hopper)(x.to(hopper))
    assert [is_repacked(layer) for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)] == [False, False, True]
    assert distance(y, expected(x.to(hopper))) < 2**-8
    torch.compiler.reset()
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x.to(hopper)), y)
    torch.testing.assert_close(mlp.state_dict(), held, rtol=0, atol=0)


def test_experts(hopper):
    pytest.importorskip("transformers", minversion="5")
    model = causal_model("mixtral", num_local_experts=3, num_experts_per_tok=2, intermediate_size=128)
    experts = convert(model.model.layers[0].mlp.experts.to(hopper), "mxfp4")
    stored = copy.deepcopy(experts)
    held, results = stored.state_dict(), []
    x, chosen = torch.randn(3, 64).bfloat16().to(hopper), torch.tensor([[2, 0], [0, 1], [1, 2]], device=hopper)
    weights, tracked = torch.rand(3, 2).to(hopper), x.clone().requires_grad_()
    for module in (experts, stored):
        gradient = torch.autograd.grad(module(tracked, chosen, weights).sum(), tracked)
        results.append([module(x, chosen, weights), *gradient])
    assert is_repacked(experts, "gate_up_proj") and is_repacked(experts, "down_proj")
    assert not is_repacked(stored, "down_proj")
    assert all(distance(got, expected) < 2**-7 for got, expected in zip(*results, strict=True))
    assert torch.equal(values(experts.down_proj[1]), values(stored.down_proj[1]))
    torch.testing.assert_close(experts.state_dict(), held, rtol=0, atol=0)


@pytest.mark.gpu
@each_change
@pytest.mark.parametrize("captured", ["repacked", "stored", "stored copy"])
def test_a_graph_follows_new_weights(x, change, captured):
    if not x.is_cuda:
        pytest.skip("needs Hopper")
    layer, other, graph = fresh(x) if captured == "stored" else warm(x), fresh(x), torch.cuda.CUDAGraph()
    held = other.state_dict(), captured == "stored copy" and layer.state_dict()
    other(x)  # loads the kernels for stored scales
    with torch.cuda.graph(graph):
        y = layer(x)
    del held
    layer(x)
    assert is_repacked(layer) == (captured == "repacked")
    (LOADS | WRITES)[change](layer, warm(x, 1))
    graph.replay()
    assert_product(y, x, 1)
