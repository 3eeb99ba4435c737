"""What a checkpoint lacks or leaves unsaid is never made up."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file

import mxgen
from mxgen.nn import Linear, convert
from tests.models.test_checkpoint import nvfp4_ones, random_bytes, write_compressed, written
from tests.support.tiny_models import causal_model, mlp, values

X = torch.randn(3, 160, generator=torch.Generator().manual_seed(1)).bfloat16()
WEIGHT_PARTS = ["weight_data", "weight_scale", "weight_global_scale"]


def without(state, key):
    assert key in state
    return {name: tensor for name, tensor in state.items() if name != key}


def configured(folder, settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


def calibrated(seed=0):
    layer = convert(mlp(seed)[0], "nvfp4", "nvfp4")
    layer.load_state_dict({"input_global_scale": torch.tensor(0.0004 * (seed + 1))}, strict=False)
    return layer


def mx_with_global_scale(seed=0):
    q = mxgen.quantize(mlp(seed)[0].weight, "mxfp4")
    return Linear.from_qtensor(mxgen.QTensor(q.data, q.scale, "mxfp4", global_scale=3.0 + seed))


def experts(format, seed=0):
    pytest.importorskip("transformers", minversion="5")
    model = causal_model("gpt_oss", seed, num_local_experts=2, num_experts_per_tok=2)
    return convert(model.model.layers[0].mlp.experts, format)


# For each kind of layer, one to save and one to load into.
LAYERS = {
    "mxfp4": lambda: [convert(mlp(seed)[0], "mxfp4") for seed in (0, 1)],
    "fp8_row": lambda: [convert(mlp(seed)[0], "fp8_row") for seed in (0, 1)],
    "nvfp4": lambda: [convert(mlp(seed)[0], "nvfp4") for seed in (0, 1)],
    "e2m3_e4m3_16": lambda: [convert(mlp(seed)[0], "e2m3_e4m3_16") for seed in (0, 1)],
    "calibrated": lambda: [calibrated(), convert(mlp(1)[0], "nvfp4", "nvfp4")],
    "optional global scale": lambda: [mx_with_global_scale(seed) for seed in (0, 1)],
    "mxfp4 experts": lambda: [experts("mxfp4", seed) for seed in (0, 1)],
    "nvfp4 experts": lambda: [experts("nvfp4", seed) for seed in (0, 1)],
}


@pytest.mark.parametrize("kind", LAYERS)
def test_no_saved_tensor_can_be_left_out(kind, tmp_path):
    source, target = LAYERS[kind]()
    state, fresh = source.state_dict(), pickle.dumps(target)
    target.load_state_dict(mxgen.load_checkpoint(written(tmp_path, state)))
    torch.testing.assert_close(target.state_dict(), state, rtol=0, atol=0)
    for key in state:
        file = written(tmp_path, without(state, key), f"{key}.safetensors")
        with pytest.raises(RuntimeError, match=f'Missing key.*"{key}"'):
            pickle.loads(fresh).load_state_dict(load_file(file))
        if key.endswith("bias"):  # only the model knows that it has one
            with pytest.raises(RuntimeError, match=f'Missing key.*"{key}"'):
                pickle.loads(fresh).load_state_dict(mxgen.load_checkpoint(file))
        else:
            with pytest.raises(mxgen.ArgumentError, match=r"^(weight|gate_up_proj|down_proj): got"):
                mxgen.load_checkpoint(file)


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4 experts"])
def test_no_part_of_a_weight_comes_back_alone(kind, tmp_path):
    for key, tensor in LAYERS[kind]()[0].state_dict().items():
        if not key.endswith("bias"):
            with pytest.raises(mxgen.ArgumentError, match=f"{key} without the weight's other parts"):
                mxgen.load_checkpoint(written(tmp_path, {key: tensor}))


def test_other_tensors_with_such_endings_stay_plain(tmp_path):
    tensors = {name: torch.ones(2) for name in ("audio_format", "logit_scale", "x_proj_scale", "weight_data.bias")}
    assert set(mxgen.load_checkpoint(written(tmp_path, tensors))) == set(tensors)


@pytest.mark.parametrize("part", WEIGHT_PARTS)
def test_a_weight_loaded_in_part_is_unusable_until_the_rest_comes(part):
    source, target = LAYERS["nvfp4"]()
    state = source.state_dict()
    assert target.load_state_dict(without(state, part), strict=False).missing_keys == [part]
    for use in (lambda: target(X), lambda: target.weight, target.state_dict):
        with pytest.raises(mxgen.ArgumentError, match=f"got only some parts .* expected {part} to be loaded"):
            use()
    target.load_state_dict({part: state[part]}, strict=False)
    assert torch.equal(target(X), source(X))


def test_a_global_scale_is_not_dropped_for_want_of_room():
    state = mx_with_global_scale().state_dict()
    for key in ("weight_format", "weight_global_scale"):
        with pytest.raises(mxgen.ArgumentError, match="no room"):
            Linear(160, 192).load_state_dict(without(state, key), strict=False)


def test_a_qtensor_needs_no_global_scale():
    q = mxgen.quantize(mlp()[0].weight, "nvfp4")
    single, layer = mxgen.QTensor(q.data, q.scale, "nvfp4"), Linear(160, 192, bias=False, weight="nvfp4")
    layer.load_state_dict({"weight": single})
    assert torch.equal(values(layer.weight), values(single))


@pytest.mark.parametrize(("build", "format"), [(calibrated, "nvfp4"), (mx_with_global_scale, "mxfp4")])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stamps_that_list_no_optional_part_still_open(build, format, tmp_path):
    import torch.distributed.checkpoint as distributed

    source, stamp = build(), f'{{"version": 1, "format": "{format}", "k": 160}}'
    state = source.state_dict() | {"weight_format": torch.tensor(list(stamp.encode()), dtype=torch.uint8)}
    distributed.save(state, checkpoint_id=tmp_path / "distributed")
    in_place = build(1).state_dict()
    distributed.load(in_place, checkpoint_id=tmp_path / "distributed")
    for loaded in (state, in_place, mxgen.load_checkpoint(written(tmp_path, state))):
        target = build(1)
        target.load_state_dict(loaded)
        assert torch.equal(target(X), source(X))


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4A16", "FP8_BLOCK"])
def test_no_tensor_of_a_compressed_tensors_layer_can_be_left_out(scheme, tmp_path):
    write_compressed(causal_model(), scheme, tmp_path)
    stored = {name: t for file in tmp_path.glob("*.safetensors") for name, t in load_file(file).items()}
    keys = [key for key in stored if ".q_proj." in key]
    assert len(keys) == (4 if scheme == "NVFP4" else 2)
    for key in keys:
        with pytest.raises(mxgen.ArgumentError, match=r"q_proj\.weight: got"):
            mxgen.load_checkpoint(written(tmp_path, without(stored, key), "cut.safetensors"))


def test_an_input_scale_is_needed_only_if_every_scheme_has_one(tmp_path):
    written(tmp_path, without(nvfp4_ones("a", 1.0, "modelopt"), "a.input_scale"))
    weights = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}
    both = weights | {"input_activations": {"dynamic": False}}
    assert list(mxgen.load_checkpoint(tmp_path)) == ["a.weight"]
    configured(tmp_path, {"config_groups": {"0": both, "1": weights}})
    assert list(mxgen.load_checkpoint(tmp_path)) == ["a.weight"]
    configured(tmp_path, {"config_groups": {"0": both}})
    with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: got no a\.input_scale"):
        mxgen.load_checkpoint(tmp_path)


def test_an_input_scale_is_a_multiplier_even_in_a_shard_without_its_weight(tmp_path):
    file = written(tmp_path, {"a.input_global_scale": torch.tensor([8.0])})
    assert mxgen.load_checkpoint(file)["a.input_global_scale"] == 0.125


@pytest.mark.parametrize("shard", "qk")
def test_fusing_needs_every_shards_input_scale(shard, tmp_path):
    tensors = nvfp4_ones("q", 1.0, "modelopt") | nvfp4_ones("k", 1.0, "modelopt")
    with pytest.raises(mxgen.ArgumentError, match=r"fuse: got .*k\.input_global_scale"):
        mxgen.load_checkpoint(written(tmp_path, without(tensors, f"{shard}.input_scale")), fuse={"qk": ["q", "k"]})


@pytest.mark.parametrize(
    ("numbers", "total", "absent"),
    [([1, 2, 3], 3, 1), ([1, 2, 3], 3, 2), ([1, 2, 3], 3, 3), ([0, 1, 2], 3, 2), ([0, 1, 2], 2, 1)],
)
def test_a_missing_shard_is_named_without_an_index(numbers, total, absent, tmp_path):
    files = {n: written(tmp_path, {f"t{n}": torch.ones(1)}, f"m2-{n:05}-of-{total:06}.safetensors") for n in numbers}
    assert len(mxgen.load_checkpoint(tmp_path)) == 3
    gone = files.pop(absent)
    gone.unlink()
    with pytest.raises(mxgen.ArgumentError, match=f"{gone.name}: got a missing shard"):
        mxgen.load_checkpoint(tmp_path)
    assert all(list(mxgen.load_checkpoint(file)) == [f"t{n}"] for n, file in files.items())


@pytest.mark.parametrize("indexed", [False, True])
def test_hidden_files_are_passed_over(indexed, tmp_path):
    file = written(tmp_path, {"a": torch.ones(1)})
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file.name}}))
    for name in ("._model.safetensors", "._model.safetensors.index.json", ".m-00001-of-00002.safetensors"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07")
    assert list(mxgen.load_checkpoint(tmp_path)) == ["a"]


def fp6_layer(layer, element, data="weight"):
    q = mxgen.quantize(mlp()[0].weight, f"mxfp6_{element}")
    return values(q), {f"{layer}.{data}": q.data, f"{layer}.weight_scale": q.scale.view(torch.uint8)}


def quark(weight, inputs="fp8_e4m3"):
    return {"weight": {"dtype": weight, "group_size": 32}, "input_tensors": {"dtype": inputs}}


@pytest.mark.parametrize(("element", "other"), [("e2m3", "e3m2"), ("e3m2", "e2m3")])
def test_fp6_takes_its_element_from_the_caller_or_the_config(element, other, tmp_path):
    expected, tensors = fp6_layer("a", element)
    file = written(tmp_path, tensors)
    with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: got FP6 codes that could be .* fp6='e3m2'"):
        mxgen.load_checkpoint(file)
    assert torch.equal(values(mxgen.load_checkpoint(file, fp6=element)["a.weight"]), expected)
    configured(tmp_path, {"global_quant_config": quark(f"fp6_{element}", inputs=f"fp6_{other}")})
    assert all(torch.equal(values(mxgen.load_checkpoint(path)["a.weight"]), expected) for path in (file, tmp_path))
    with pytest.raises(mxgen.ArgumentError, match=f"fp6: got '{other}', expected '{element}'"):
        mxgen.load_checkpoint(file, fp6=other)
    with pytest.raises(mxgen.ArgumentError, match="fp6: got 'e2m1'"):
        mxgen.load_checkpoint(file, fp6="e2m1")


def test_a_config_with_both_fp6_elements_needs_the_callers_word(tmp_path):
    expected, tensors = fp6_layer("b", "e3m2")
    written(tmp_path, fp6_layer("a", "e2m3")[1] | tensors)
    configured(tmp_path, {"global_quant_config": quark("fp6_e2m3"), "layer_quant_config": {"b": quark("fp6_e3m2")}})
    with pytest.raises(mxgen.ArgumentError, match=r"both e2m3 and e3m2 .* names="):
        mxgen.load_checkpoint(tmp_path)
    assert torch.equal(values(mxgen.load_checkpoint(tmp_path, names="b.*", fp6="e3m2")["b.weight"]), expected)


def test_fp6_in_blocks_is_not_guessed(tmp_path):
    with pytest.raises(mxgen.ArgumentError, match="w: got FP6 codes"):
        mxgen.load_checkpoint(written(tmp_path, {"w_blocks": random_bytes(8, 2, 24), "w_scales": random_bytes(8, 2)}))


def test_a_stamp_and_compressed_tensors_names_tell_the_fp6_element(tmp_path):
    expected, tensors = fp6_layer("a", "e2m3", "weight_packed")
    own = convert(mlp()[0], "mxfp6_e3m2")
    state = mxgen.load_checkpoint(written(tmp_path, tensors | own.state_dict()))
    assert torch.equal(values(state["a.weight"]), expected) and torch.equal(values(state["weight"]), values(own.weight))


def test_integers_are_not_read_as_fp4(tmp_path):
    written(tmp_path, {"a.weight": random_bytes(8, 32), "a.weight_scale": random_bytes(8, 2)})
    configured(tmp_path, {"global_quant_config": quark("int4")})
    with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: got 4-bit integers"):
        mxgen.load_checkpoint(tmp_path)
    configured(tmp_path, {"global_quant_config": quark("fp4")})
    assert mxgen.load_checkpoint(tmp_path)["a.weight"].format == "mxfp4"


def test_other_groups_are_not_read_as_ragged_ones(tmp_path):
    written(tmp_path, {"a.weight": torch.ones(8, 192).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(8, 2)})
    configured(tmp_path, {"config_groups": {"0": {"weights": {"group_size": 96}}}})
    with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: got groups of 96 .* expected 128"):
        mxgen.load_checkpoint(tmp_path)
    configured(tmp_path, {"config_groups": {"0": {"weights": {"group_size": 128}}}})
    assert mxgen.load_checkpoint(tmp_path)["a.weight"].format == "fp8_1x128"
