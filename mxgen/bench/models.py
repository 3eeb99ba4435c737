"""Whole-model figures: `python -m mxgen.bench.models --json FILE --plot FILE`.

Each part runs in its own process, so a fault or a hang in one loses none of the others.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import statistics
import sys
import time
import timeit
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from mxgen.bench import timer
from mxgen.bench.model_decode import LLAMA_8B, LLAMA_TINY, linear_bytes, llamas
from mxgen.bench.model_eager import MODELS, generation, lora_step
from mxgen.bench.model_training import SMALL_RUN, TINY_RUN, VARIANTS, linear_step, train

PARTS = ("training", "linear", "decode", "generate", "lora")
DEFAULT_PARTS = PARTS[:3]  # the others need transformers and peft
Result = dict[str, Any]


def _place(tiny: bool) -> torch.device:
    return torch.device("cpu") if tiny else torch.device("cuda", 0)


def _timed(calls: Mapping[str, Callable[[], object]], tiny: bool) -> Result:
    """Microseconds for each call, and how many times as fast as bf16 that is."""
    if tiny:
        device, times = "CPU path", {name: timeit.timeit(call, number=1) * 1e6 for name, call in calls.items()}
    else:
        device, times = torch.cuda.get_device_name(), timer.time_calls({n: [c] for n, c in calls.items()}, seconds=0.3)
    return {"device": device, "microseconds": times, "speedup": {name: times["bf16"] / t for name, t in times.items()}}


def decode(tiny: bool) -> Result:
    models = llamas(LLAMA_TINY if tiny else LLAMA_8B, _place(tiny))
    held = {name: linear_bytes(model) for name, model in models.items()}
    return _timed(models, tiny) | {"linear_bytes": held, "memory_ratio": held["mxfp4"] / held["bf16"]}


def linear(tiny: bool) -> Result:
    steps = {name: linear_step(name, 64 if tiny else 8192, _place(tiny)) for name in VARIANTS}
    with ThreadPoolExecutor() as pool:  # the first calls compile, side by side
        faults = {name: pool.submit(step).exception for name, step in steps.items()}
    errors = {name: repr(fault()) for name, fault in faults.items() if fault()}
    result = _timed({name: step for name, step in steps.items() if name not in errors}, tiny)
    return result | ({"error": errors} if errors else {})


def generate(tiny: bool) -> Result:
    return {name: result for kind in MODELS for name, result in generation(kind, _place(tiny), tiny).items()}


def lora(tiny: bool) -> Result:
    return lora_step(_place(tiny), tiny)


def training(variant: str, tiny: bool) -> Result:
    losses = train(variant, TINY_RUN if tiny else SMALL_RUN, _place(tiny))
    return {"final_loss": statistics.fmean(losses[-len(losses) // 8 :]), "losses": losses}


def _serve(job: Callable[[], Result], pipe: Connection) -> None:
    torch.set_num_threads(1)
    start = time.monotonic()
    try:
        pipe.send(job() | {"seconds": round(time.monotonic() - start, 1)})
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def isolated(jobs: Mapping[str, Callable[[], Result]], seconds: float) -> dict[str, Result]:
    """Runs `jobs` at once, in forks of this process, which must not have started CUDA."""
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    started, results = {}, {}
    for name, job in jobs.items():
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(job, writer), daemon=True)
        process.start()
        writer.close()
        started[name] = (process, reader)
    for name, (process, reader) in started.items():
        try:
            ready = reader.poll(max(deadline - time.monotonic(), 0))
            results[name] = reader.recv() if ready else {"error": f"no result in {seconds:.0f} s"}
        except EOFError:
            results[name] = {"error": "its process died"}
        process.kill()
        process.join()
    return results


def plot(runs: Mapping[str, Result], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    losses = {name: torch.tensor(run["losses"]) for name, run in runs.items() if "losses" in run}
    for name, loss in losses.items():
        (line,) = curves.plot(loss, linewidth=0.8, label=f"{name}: {runs[name]['final_loss']:.3f}")
        if "bf16" in losses:
            window = max(len(loss) // 20, 1)
            gap = (100 * (loss / losses["bf16"] - 1)).unfold(0, window, 1).mean(1)
            gaps.plot(range(window - 1, len(loss)), gap, color=line.get_color())
    curves.set(xlabel="step", ylabel="loss, nats per byte", title="Training loss")
    curves.legend(title="mean of the last eighth")
    gaps.set(xlabel="step", ylabel="% above bf16", title="Distance from bf16, running mean")
    gaps.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mxgen.bench.models", description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--plot", type=Path, help="draw the loss curves here")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be repeated")
    parser.add_argument("--seconds", type=float, default=600, help="time limit for all parts together")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes on the CPU path, to try the benchmark itself")
    options = parser.parse_args()
    parts = [part for part in PARTS if part in (options.only or DEFAULT_PARTS)]
    if options.plot and "training" not in parts:
        parser.error("--plot draws the training part, which --only leaves out")
    deadline, failed = time.monotonic() + options.seconds, False
    probe = {"gpu": lambda: {"found": torch.cuda.is_available()}}  # asking here would spoil CUDA for the forks
    if not options.tiny and not isolated(probe, options.seconds)["gpu"].get("found"):
        parser.error("there is no CUDA GPU; --tiny runs on the CPU")

    results: Result = {"torch": torch.__version__}
    for index, part in enumerate(parts):
        jobs: dict[str, Callable[[], Result]]
        if part == "training":  # not timed, so its runs share the GPU
            jobs = {variant: functools.partial(training, variant, options.tiny) for variant in VARIANTS}
        else:
            job = {"linear": linear, "decode": decode, "generate": generate, "lora": lora}[part]
            jobs = {part: functools.partial(job, options.tiny)}
        share = 1 if index == len(parts) - 1 else 0.6
        found = isolated(jobs, share * (deadline - time.monotonic()))
        results[part] = found.get(part, found)
        for name, result in found.items():
            failed |= "error" in result
            shown = {key: value for key, value in result.items() if key != "losses"}
            print(part if name == part else f"{part}, {name}", json.dumps(shown, indent=2), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results) + "\n")
    if options.plot:
        plot(results["training"], options.plot)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
