"""`convert` with a scale search, a scale rounding and calibration."""

import copy

import pytest
import torch

import mxgen
from mxgen.nn import convert, convert_for_training
from mxgen.nn.calibration import calibrate
from tests.models.test_architectures import TOKENS, build
from tests.support.tiny_models import distance, mlp, values

pytestmark = pytest.mark.filterwarnings("ignore:.*dense:mxgen.MxgenWarning")

X = (torch.randn(24, 160, generator=torch.Generator().manual_seed(1)) * torch.logspace(-1, 1, 160)).bfloat16()
X = X[:, torch.randperm(160, generator=torch.Generator().manual_seed(2))]


def mean_square(x):
    return x.flatten(0, -2).float().square().mean(0)


def assert_cast(got, weight, format, **options):
    assert torch.equal(values(got), values(mxgen.quantize(weight, format, **options)))


@pytest.mark.parametrize(
    "options",
    [{}, {"scale_search": True}, {"scale_rounding": "even"}, {"scale_search": True, "scale_rounding": "ceil"}],
)
def test_the_options_reach_the_cast_and_that_of_weights_loaded_later(options):
    model = convert(mlp(), "mxfp4", **options)
    assert_cast(model[0].weight, mlp()[0].weight, "mxfp4", **options)
    model.load_state_dict(mlp(seed=1).state_dict())
    assert_cast(model[2].weight, mlp(seed=1)[2].weight, "mxfp4", **options)
    assert not hasattr(mxgen.nn.to_dense(model)[0], "_scale_options")


def test_calibration_weights_the_search_by_each_layers_own_input(device):
    dense, x = mlp().to(device), X.to(device)
    model = convert(mlp().to(device), "nvfp4", calibration=(each for each in [X]))
    for index in (0, 2):
        importance = mean_square(dense[:index](x))
        assert_cast(model[index].weight, dense[index].weight, "nvfp4", scale_search=True, importance=importance)


def test_each_step_brings_the_outputs_closer():
    steps = {}, {"scale_search": True}, {"calibration": X[:12].split(4)}
    plain, searched, calibrated = (distance(convert(mlp(), "nvfp4", **each)(X[12:]), mlp()(X[12:])) for each in steps)
    assert plain > searched > calibrated


def test_batches_of_every_kind_count_by_their_rows():
    model = mlp()
    found = calibrate(model, [model[0]], [X[:2], {"input": X[2:8].view(2, 3, -1)}, (X[8],), [X[9:]], X[:0]])
    torch.testing.assert_close(found[model[0], "weight"], mean_square(X))


def test_calibration_runs_in_eval_mode_and_leaves_no_trace():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(160, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
    model[3].eval()
    torch.testing.assert_close(calibrate(model, [model[1]], [X.float()])[model[1], "weight"], mean_square(X))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        convert(model, calibration=[torch.ones(2, 160), torch.ones(2, 80)])
    assert [each.training for each in model] == [True, True, True, False] and type(model[1]) is torch.nn.Linear
    assert model[2].num_batches_tracked == 0 and not model[1]._forward_hooks


def test_a_compiled_model_is_calibrated_too():
    model = mlp()
    model.compile(backend="eager")
    with torch.no_grad():
        model.eval()(X)
    torch.testing.assert_close(calibrate(model, [model[0]], [X])[model[0], "weight"], mean_square(X))


def test_a_conv1d_has_its_columns_first():
    model, inputs = build("gpt2"), []
    layer = model.transformer.h[0].mlp.c_proj
    weight = layer.weight.T
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    convert(model, "nvfp4", calibration=[{"input_ids": TOKENS}])
    assert_cast(layer.weight, weight, "nvfp4", scale_search=True, importance=mean_square(inputs[0]))


class Products(torch.overrides.TorchFunctionMode):
    """Records the rows that the model itself multiplies by each matrix, under that matrix's address."""

    def __init__(self):
        super().__init__()
        self.rows = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("linear", "matmul", "__matmul__"):
            self.rows[args[1].data_ptr()] = args[0]
        elif function.__name__ == "bmm":
            self.rows |= {weight.data_ptr(): x for x, weight in zip(*args, strict=True)}
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "nemotron_h", "phimoe"])
def test_each_expert_gets_the_mean_squares_of_its_own_rows(kind):
    model = build(kind)
    model.set_experts_implementation("eager")
    with Products() as products:
        model(TOKENS)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    stacks = {name: stack for name, stack in experts.named_parameters() if stack.dim() == 3}
    found = calibrate(model, [experts], [TOKENS])
    for name, stack in stacks.items():
        expected = torch.stack([mean_square(products.rows[matrix.data_ptr()]) for matrix in stack])
        torch.testing.assert_close(found[experts, name], expected, rtol=1e-4, atol=1e-9)

    transposed = kind in ("gpt_oss", "llama4_text")
    convert(model, "nvfp4", calibration=[TOKENS])
    for name, stack in stacks.items():
        options = {"global_scale": "per_matrix", "scale_search": True, "importance": found[experts, name]}
        assert_cast(getattr(experts, name), stack.mT if transposed else stack, "nvfp4", **options)


def test_offloaded_experts_are_calibrated_like_any_others():
    accelerate = pytest.importorskip("accelerate")
    models = build("gpt_oss"), accelerate.cpu_offload(build("gpt_oss"), "cpu")
    plain, offloaded = (convert(model, "nvfp4", calibration=[TOKENS])(TOKENS).logits for model in models)
    assert torch.equal(plain, offloaded)


def test_experts_under_adapters_are_calibrated():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    models = build("mixtral"), build("mixtral")
    experts = [model.model.layers[0].mlp.experts for model in models]
    convert(models[0], "nvfp4", calibration=[TOKENS])
    convert(peft.get_peft_model(models[1], config), "nvfp4", calibration=[TOKENS])  # new adapters add nothing
    assert torch.equal(*(values(each.down_proj) for each in experts))


def test_training_layers_are_calibrated_through_their_own_products():
    dense = build("gpt_oss")
    model = convert_for_training(copy.deepcopy(dense))
    found, expected = (
        calibrate(each, [layer := each.model.layers[0].mlp.experts], [TOKENS])[layer, "down_proj"]
        for each in (model, dense)
    )
    assert 0 < distance(found, expected) < 0.2


def test_matrices_that_get_no_input_are_named_and_searched_alike():
    model = build("phimoe")
    model.spare = torch.nn.Linear(64, 8)
    experts = model.model.layers[0].mlp.experts
    weights = model.spare.weight, experts.down_proj
    with pytest.warns(mxgen.MxgenWarning, match=r"no input to 9 of the matrices, first in model.layers.0.mlp.experts"):
        convert(model, "mxfp4", calibration=[TOKENS[:1, :1]])
    assert_cast(model.spare.weight, weights[0], "mxfp4", scale_search=True)
    unweighted = values(mxgen.quantize(weights[1], "mxfp4", scale_search=True))
    assert (values(experts.down_proj) == unweighted).flatten(1).all(1).sum() == 2


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8_row", {"scale_search": True}, "scale_search: got True, expected False: fp8_row"),
        ("nvfp4", {"scale_search": "yes"}, "scale_search: got 'yes'"),
        ("nvfp4", {"scale_rounding": "ceil"}, "scale_rounding: got 'ceil'"),
        ("mxfp4", {"scale_rounding": "up"}, "scale_rounding: got 'up'"),
        ("fp8_row", {"calibration": [X]}, "calibration: .* fp8_row has no scale search"),
        ("nvfp4", {"calibration": [X], "scale_search": False}, "calibration: .* scale_search is False"),
        ("nvfp4", {"calibration": X}, "calibration: got Tensor"),
        ("nvfp4", {"calibration": {"input": X}}, "calibration: got dict"),
        ("nvfp4", {"calibration": 8}, "calibration: got int"),
        ("nvfp4", {"calibration": []}, "calibration: got no batch"),
        ("nvfp4", {"calibration": ["Some text"]}, "calibration: got a batch of type str"),
        ("nvfp4", {"calibration": [X, X / 0]}, "calibration: got NaN or Inf in the squared inputs of 0.weight"),
    ],
)
def test_bad_options_are_named_before_a_layer_changes(format, options, message):
    model = mlp()
    with pytest.raises(mxgen.MxgenError, match=message):
        convert(model, format, **options)
    assert type(model[0]) is torch.nn.Linear


def test_a_model_on_the_meta_device_cannot_be_calibrated():
    with pytest.raises(mxgen.ArgumentError, match=r"calibration: .* '0' is on the meta device"):
        convert(mlp().to("meta"), calibration=[X])
