"""Writes the fixtures in files/ with release 0.1.0. They record the past: never write them with a later mxgen.

From the root of a clone, with no GPU:

    release=$(mktemp -d) && git archive cbb36c4 mxgen specs templates | tar -x -C "$release"
    PYTHONPATH="$release:." python -P -m tests.released.write
"""

import dataclasses
import inspect
import json
import os
import pickle
import pkgutil
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import mxgen
from mxgen.bench import results
from mxgen.bench.suites import SUITES
from mxgen.spec import find_specs
from mxgen.spec.parse import KEYS
from tests.released import interface, usage, write_tuning

FILES = Path(__file__).absolute().with_name("files")
RELEASE = Path(mxgen.__file__).absolute().parents[1]

PUBLIC_PACKAGES = ("mxgen", "mxgen.nn", "mxgen.reference", "mxgen.checkpoint")
OTHER_NAMES = (
    "mxgen:__version__",
    "mxgen.bench.models:main",
    "mxgen.bench.timer:time_calls",
    "mxgen.cli:main",
    "mxgen.formats:BF16",
    "mxgen.formats:PRESETS",
    "mxgen.op:Op",
    "mxgen.support",
    "mxgen.thunder:executor",
)

EVERY_KEY = """\
version: 1
name: keys_gemm
op: gemm
dtype: torch.float8_e4m3fn
scale_format: fp32
a: &rows {group_size: 128}
b: {<<: *rows, group_size: [128, 128]}
out_dtype: FP32
tile: {sm90: 128x128x128, sm_80: auto}
precision: fast-accum
batch_invariant: true
target: [sm_80, 9.0]
---
name: keys_grouped_n
op: grouped_gemm
grouping: n
a: fp16
b: {format: nvfp4, scale_layout: swizzled}
target: sm_90a
---
name: keys_grouped_k
op: grouped_gemm
grouping: k
format: mxfp8
tile: [128, 128, 64]
target: sm_89
---
name: keys_quantize
op: quantize
dtype: e2m1
scale_format: ue8m0
group_size: 64
scale_layout: swizzled
in_dtype: [bfloat16, fp32]
scale_rounding: even
prologue: rmsnorm
---
name: keys_dequantize
op: dequantize
format: mxfp6_e3m2
out_dtype: fp16
target: [sm_86, sm_100, sm_103, sm_120, sm_121]
"""


def write_json(name, entries):
    """One entry to a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_specs():
    shutil.copytree(RELEASE / "specs", "specs")
    assert all(f"{key}:" in EVERY_KEY for key in KEYS)
    Path("every_key.yaml").write_text(EVERY_KEY)
    ops, described = {}, {}
    for path in (*sorted(Path("specs").iterdir()), Path("every_key.yaml")):
        specs, errors = find_specs([str(path)])
        assert not errors, errors
        for spec in specs:
            ops[spec.name] = mxgen.load(path, name=spec.name)
            described[spec.name] = {"file": str(path), "spec": usage.describe_spec(spec), "repr": repr(ops[spec.name])}
    outputs = {f"specs/{name}": usage.run_op(op) for name, op in ops.items()}
    write_json("specs.json", described)
    Path("ops.pickle").write_bytes(pickle.dumps(ops))
    return outputs


def write_qtensors():
    qtensors = usage.make_qtensors()
    torch.save(qtensors, "qtensors.pt")
    write_json("qtensors.json", {name: usage.describe_qtensor(q) for name, q in qtensors.items()})
    return {f"qtensors/{name}": usage.run_qtensor(q) for name, q in qtensors.items()}


def write_models():
    outputs = {}
    for name, build in usage.MODELS.items():
        model = build(seed=10)
        if name == "inference":
            model.load_state_dict(model.state_dict() | {"calibrated.input_global_scale": torch.tensor(0.003)})
        outputs[f"models/{name}"] = usage.run_model(model)
        torch.save(model, f"{name}.module.pt")
        torch.save(model.state_dict(), f"{name}.state.pt")
        save_file(model.state_dict(), f"{name}.safetensors")
    return outputs


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "mxgen":
            self.calls.append((operator.name().removeprefix("mxgen::"), args, kwargs or {}, result))
        return result


def write_operators():
    with Recording() as recording:
        usage.call_every_function()
    schemas = sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("mxgen::"))
    assert len({name for name, *_ in recording.calls}) == len(schemas)
    Path("schemas.txt").write_text("\n".join(schemas) + "\n")
    torch.save(recording.calls, "operator_calls.pt")


def write_interface():
    paths = [f"{package}:{name}" for package in PUBLIC_PACKAGES for name in pkgutil.resolve_name(package).__all__]
    described = {}
    for path in (*paths, *OTHER_NAMES):
        value = pkgutil.resolve_name(path)
        described[path] = {}
        if inspect.isclass(value) and issubclass(value, Exception):
            described[path] = {"bases": [f"{base.__module__}:{base.__name__}" for base in value.__mro__[1:-3]]}
        elif inspect.isfunction(value) or inspect.isclass(value):
            described[path] = {"parameters": interface.parameters(value)}
        for name in vars(value) if inspect.isclass(value) else ():
            if not name.startswith("_") or name in ("__call__", "__getitem__"):
                member = getattr(value, name)
                described[f"{path}.{name}"] = {"parameters": interface.parameters(member)} if callable(member) else {}
    write_json("interface.json", described)
    write_json("commands.json", interface.command_options())


def write_bench_results():
    """The times are made up."""
    pair, ours, theirs = SUITES["packed"].comparisons[0], results.Timing(10.0), results.Timing(20.0)
    names = ("packed", pair.ours.name, pair.peer.name)
    rows = [results.Row(*names, str(s), s.m, "TFLOP/s", ours, theirs, pair.target, pair.floor) for s in pair.shapes[:2]]
    limit = dataclasses.replace(theirs, microseconds=2e6)
    names = ("compile", "compile", "a limit of 2 s", "bf16 by mxfp4, M = 16")
    rows.append(results.Row(*names, 16, "", results.Timing(500_000), limit, floor=1.0))
    results.save(results.Results("Test card", {"mxgen": mxgen.__version__}, rows), Path("bench.json"))


def main():
    assert not FILES.is_relative_to(RELEASE), "this is the clone's mxgen, not the release's"
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    os.chdir(FILES)  # a pickled op holds its spec's path
    os.environ["MXGEN_TUNING_FILE"] = "tuning.json"
    outputs = write_specs() | write_qtensors() | write_models()
    flat = {f"{case}/{name}": tensor for case, tensors in outputs.items() for name, tensor in tensors.items()}
    save_file(flat, "outputs.safetensors")
    write_operators()
    write_interface()
    write_bench_results()
    write_json("tuning_plans.json", write_tuning.write(Path("tuning.json")))


if __name__ == "__main__":
    main()
