"""Which layers the converters take, what they say of the rest, and the way back."""

import copy
import pickle
import re

import pytest
import torch

import mxgen
from mxgen.nn import Linear, convert, convert_for_training, to_dense
from mxgen.nn.mlp import FusedMLP
from tests.support.tiny_models import causal_model, distance, mlp, values

X = torch.randn(3, 160, generator=torch.Generator().manual_seed(1)).bfloat16()
TOKENS = torch.arange(3, 15)[None]
each_change = pytest.mark.parametrize("change", [convert, convert_for_training])
pytestmark = pytest.mark.filterwarnings("error::mxgen.MxgenWarning")


class StartsAtOne(torch.nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        torch.nn.init.ones_(self.bias)


class Doubles(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class InheritsDoubling(Doubles):
    pass


class DoublesInCall(torch.nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class HasMethod(torch.nn.Linear):
    def backwards(self, y):
        return y @ self.weight


class HasActivation(torch.nn.Linear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.activation = torch.relu


def conv1d_model():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    torch.manual_seed(0)
    return torch.nn.Sequential(conv1d(160, 160), conv1d(32, 160))


@each_change
def test_a_plain_subclass_is_converted_and_comes_back(change):
    layer, plain = StartsAtOne(160, 8), torch.nn.Linear(160, 8)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(change(layer)(X.float()), change(plain)(X.float()))
    back = to_dense(pickle.loads(pickle.dumps(layer)))
    assert type(back) is StartsAtOne and vars(back).keys() == vars(StartsAtOne(160, 8)).keys()


@each_change
@pytest.mark.parametrize("cls", [Doubles, InheritsDoubling, DoublesInCall, HasMethod, HasActivation])
def test_any_other_subclass_is_reported_once_with_its_share(change, cls):
    def build():
        return torch.nn.Sequential(cls(32, 32, False), cls(32, 32, False), torch.nn.Linear(32, 192, False))

    with pytest.warns(mxgen.MxgenWarning, match=rf"^25% of the parameters .* 0 \({cls.__name__}\), 1 ") as caught:
        model = change(build())
    assert [each.filename for each in caught] == [__file__] and type(model[0]) is cls
    with pytest.warns(mxgen.MxgenWarning, match=r"^the model is unchanged.*; 12\.5% of the parameters") as caught:
        convert(model, skip=["1", "2"])
    assert len(caught) == 1
    change(build(), skip=["0", "1"])


def test_torchs_attention_keeps_the_layer_that_it_never_calls():
    with pytest.warns(mxgen.MxgenWarning, match="97% .* in_proj_weight .* out_proj "):
        convert(torch.nn.MultiheadAttention(32, 2))


def test_training_reports_the_layers_that_it_cannot_take():
    with pytest.warns(mxgen.MxgenWarning, match=r"0 \(Conv1D\)"):
        convert_for_training(conv1d_model().append(torch.nn.Linear(32, 32)))


def test_a_conv1d_can_be_reset():
    layer = convert(conv1d_model())[1]
    before = values(layer.weight)
    layer.reset_parameters()
    assert layer.weight.shape == (32, 160) and not torch.equal(values(layer.weight), before)


@each_change
def test_adapters_stay_dense_and_trainable(change):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(causal_model(), config)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    change(model)(TOKENS, labels=TOKENS).loss.backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()} == set(trained)
    changed = [name for name, each in model.named_modules() if isinstance(each, Linear | mxgen.nn.TrainingLinear)]
    assert len(changed) == 7 and all(name.endswith(".base_layer") for name in changed)


def test_a_prompt_encoder_stays_dense():
    peft = pytest.importorskip("peft")
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32)
    model = convert(peft.get_peft_model(causal_model(), config))
    assert all(p.requires_grad for p in model.prompt_encoder.parameters())
    assert isinstance(model.base_model.lm_head, Linear)


@pytest.mark.parametrize("adapt_first", [False, True])
@torch.no_grad()
def test_an_adapter_on_a_conv1d_merges_the_right_way_round(adapt_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, fan_in_fan_out=adapt_first)
    model = conv1d_model()
    model = convert(peft.get_peft_model(model, config)) if adapt_first else peft.get_peft_model(convert(model), config)
    assert not model.base_model.model[0].fan_in_fan_out
    expected = model(X.float())
    assert distance(to_dense(model).merge_and_unload()(X.float()), expected) < 2**-7


class Reader(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.called, self.read = use, torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, x):
        return self.use(self.called(x), self.read.weight)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: w @ x,
        lambda x, w: x @ w,
        lambda x, w: x @ w.T,
        lambda x, w: x @ (2 * w),
        lambda x, w: x @ w.type(torch.float32),
        lambda x, w: x @ w.to(x.dtype),
        lambda x, w: torch.cat([x, w]),
        lambda x, w: torch.nn.functional.linear(x, weight=w),
    ],
)
def test_a_direct_use_of_a_weight_names_the_skip_that_works(use):
    def build():
        return torch.nn.Sequential(torch.nn.Sequential(Reader(use), Reader(use)))

    x, model = torch.randn(32, 32), convert(build())
    with pytest.raises((mxgen.ArgumentTypeError, AttributeError), match="packed weight") as caught:
        model(x)
    assert not hasattr(model[0][0].read.weight, "T")
    model = convert(build(), skip=re.search("skip='(.*)'", str(caught.value))[1])
    assert model(x).isfinite().all() and isinstance(model[0][1].called, Linear)


@each_change
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "MXFP4A16"])
def test_a_model_from_compressed_tensors_is_shown_the_way(change, scheme, tmp_path):
    transformers, compressors = map(pytest.importorskip, ("transformers", "compressed_tensors.compressors"))
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    source = causal_model()
    apply_quantization_config(source, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, parameter in source.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.fill_(2**-6 * name.endswith("_scale"))
    compressor = compressors.ModelCompressor.from_pretrained_model(source)
    compressor.compress_model(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for _ in range(2):  # its first call decompresses it
        with pytest.raises(mxgen.ArgumentError, match=r"q_proj: .* compressed-tensors .*mxgen\.from_pretrained"):
            change(loaded)
        assert type(loaded.lm_head) is torch.nn.Linear
        expected = loaded(TOKENS).logits
    model = convert(causal_model(seed=1), "fp8_row" if "FP8" in scheme else "mxfp4", skip="lm_head")
    model.load_state_dict(mxgen.load_checkpoint(tmp_path))
    assert distance(model(TOKENS).logits, expected) < 2**-4  # the first scheme also casts activations, to 4 bits


@pytest.mark.parametrize(("weight", "activation"), [("mxfp4", None), ("nvfp4", "nvfp4"), ("fp8_128x128", "fp8_1x128")])
def test_to_dense_gives_the_decoded_weights_in_the_layers_dtype(weight, activation):
    model = convert(mlp(), weight, activation).half()
    model[0].load_state_dict({"input_global_scale": torch.ones(1)} if activation else {}, strict=False)
    model(X.half())
    decoded, bias = values(model[0].weight).half(), model[0].bias
    assert to_dense(model) is model and list(model.state_dict()) == list(mlp().state_dict())
    assert torch.equal(model[0](X.half()), torch.nn.functional.linear(X.half(), decoded, bias))
    assert model[0].bias is bias and not model[0].weight.requires_grad
    assert vars(model[0]).keys() == vars(mlp()[0]).keys()


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("mixtral", {"num_local_experts": 4})])
@torch.no_grad()
def test_to_dense_undoes_fusing(kind, options):
    skip = "gate" if options else None
    fused, unfused = (convert(causal_model(kind, **options), skip=skip, fuse_mlp=fuse) for fuse in (True, False))
    fused(TOKENS)
    to_dense(fused)
    for got, expected in zip(fused.modules(), causal_model(kind, **options).modules(), strict=True):
        assert type(got) is type(expected) and vars(got).keys() == vars(expected).keys()
        assert not got._load_state_dict_post_hooks
    assert torch.equal(fused(TOKENS).logits, to_dense(unfused)(TOKENS).logits)
    assert isinstance(convert(fused, skip=skip, fuse_mlp=True).model.layers[0].mlp, FusedMLP) == (kind == "llama")


@pytest.mark.parametrize("offload_first", [False, True])
def test_to_dense_keeps_a_model_offloaded(offload_first):
    accelerate = pytest.importorskip("accelerate")
    model = convert(accelerate.cpu_offload(mlp(), "cpu")) if offload_first else convert(mlp())
    model = model if offload_first else accelerate.cpu_offload(model, "cpu")
    expected = to_dense(convert(mlp()))(X)
    assert torch.equal(to_dense(model)(X), expected) and model[0].weight.is_meta
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(X), expected)


def test_to_dense_reads_repacked_scales(device):
    model = convert(mlp().to(device), "mxfp4", "fp8_row")
    expected = to_dense(copy.deepcopy(model)).state_dict()
    model[0](X.to(device))
    torch.testing.assert_close(to_dense(model).state_dict(), expected, rtol=0, atol=0)


def test_a_refused_to_dense_changes_no_layer():
    patched, partial = convert(mlp()), convert(mlp())
    patched[2].forward = lambda x: x
    partial.load_state_dict({"2.weight_data": partial[2].weight_data}, strict=False)
    for model, message in ((patched, "^2: got a layer whose forward"), (partial, "only some parts")):
        with pytest.raises(mxgen.ArgumentError, match=message):
            to_dense(model)
        assert type(model[0]) is Linear
    with pytest.raises(mxgen.ArgumentTypeError, match="model: got dict"):
        to_dense({})
