"""What users stored with release 0.1.0 opens whole, and gives what it gave then."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import mxgen
from mxgen.cli import main
from tests.released import usage
from tests.released.recorded import FILES, assert_as_released, read_json

pytestmark = pytest.mark.filterwarnings("error::mxgen.MxgenWarning")

SPECS, QTENSORS = read_json("specs.json"), read_json("qtensors.json")
each_model = pytest.mark.parametrize("name", usage.MODELS)


def assert_op_as_released(name, op):
    assert usage.describe_spec(op.spec) == SPECS[name]["spec"] and repr(op) == SPECS[name]["repr"]
    assert_as_released(f"specs/{name}", usage.run_op(op))


@pytest.mark.parametrize("name", SPECS)
def test_a_spec_file(name):
    assert_op_as_released(name, mxgen.load(FILES / SPECS[name]["file"], name=name))


@pytest.mark.parametrize("name", [name for name in SPECS if SPECS[name]["file"].startswith("specs/")])
def test_a_shipped_spec_keeps_its_name_and_meaning(name):
    assert_as_released(f"specs/{name}", usage.run_op(mxgen.load(name)))


@pytest.fixture(scope="module")
def ops():
    return pickle.loads((FILES / "ops.pickle").read_bytes())


@pytest.mark.parametrize("name", SPECS)
def test_a_pickled_op(name, ops):
    assert_op_as_released(name, ops[name])
    old, fresh = ops[name].spec, mxgen.load(FILES / SPECS[name]["file"], name=name).spec
    for field in ("a", "b", "out", "inputs", "targets"):
        assert getattr(old, field) == getattr(fresh, field), field
    assert pickle.loads(pickle.dumps(ops[name])).spec == old


def test_a_pickled_op_plans_as_a_fresh_one_does(ops):
    assert ops["mx_fp8_bf16"].kernels() == mxgen.load(FILES / "specs/mx_fp8_bf16.yaml").kernels()


@pytest.fixture(scope="module")
def qtensors():
    """By `weights_only`, which builds no classes but those that the user's program lists."""
    with torch.serialization.safe_globals([mxgen.QTensor, type(mxgen.nn.Linear(32, 1).weight)]):
        return torch.load(FILES / "qtensors.pt", weights_only=True)


@pytest.mark.parametrize("name", QTENSORS)
def test_a_pickled_qtensor(name, qtensors):
    for q in (qtensors[name], qtensors[name].to("cpu")):
        assert isinstance(q, mxgen.QTensor) and usage.describe_qtensor(q) == QTENSORS[name]
        assert_as_released(f"qtensors/{name}", usage.run_qtensor(q))


@each_model
def test_a_pickled_model(name):
    model = torch.load(FILES / f"{name}.module.pt", weights_only=False)
    assert repr(model) == repr(usage.MODELS[name](seed=0))
    assert_as_released(f"models/{name}", usage.run_model(model))

    # It can still be saved and loaded.
    fresh = usage.MODELS[name](seed=0)
    fresh.load_state_dict(model.state_dict())
    model.load_state_dict(fresh.state_dict())
    assert_as_released(f"models/{name}", usage.run_model(model))


READERS = {
    "torch.load": lambda name: torch.load(FILES / f"{name}.state.pt", weights_only=True),
    "safetensors": lambda name: load_file(FILES / f"{name}.safetensors"),
    "load_checkpoint": lambda name: mxgen.load_checkpoint(FILES / f"{name}.safetensors"),
}


@each_model
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("on_meta", [False, True], ids=["in_place", "on_meta"])
def test_saved_weights(name, reader, on_meta):
    with torch.device("meta" if on_meta else "cpu"):
        model = usage.MODELS[name](seed=0)
    model.load_state_dict(READERS[reader](name), assign=on_meta)
    assert_as_released(f"models/{name}", usage.run_model(model))


@each_model
def test_a_state_dict_keeps_its_keys_shapes_and_dtypes(name):
    """torch.distributed.checkpoint reads saved entries into those of the model's own state dict."""
    saved, model = READERS["safetensors"](name), usage.MODELS[name](seed=0)
    model.load_state_dict(saved)
    then, now = ({key: (t.shape, t.dtype) for key, t in state.items()} for state in (saved, model.state_dict()))
    assert now == then


def test_benchmark_results(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "--from", str(FILES / "bench.json")])
    out = capsys.readouterr().out
    assert stop.value.code == 0 and out.count("10.0 / 20.0 (2.00x)") == 2 and "| 500000 " in out
    assert "target" not in out and "limit" not in out
