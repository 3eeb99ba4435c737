"""Prints how today's planner launches each call of files/tuning_plans.json, under this process's tuning file."""

import json
from pathlib import Path

from mxgen.formats import OUTPUTS, get_format
from mxgen.plan.gemm.examples import example_problem, with_column_major_scales
from mxgen.plan.gemm.select import plan_gemm
from mxgen.targets import TARGETS, Machine


def launches(call):
    a, w, out = get_format(call["a"]), get_format(call["w"]), OUTPUTS[call.get("out", "bf16")]
    options = {name: call[name] for name in ("precision", "grouping", "groups") if name in call}
    problem = example_problem(a, w, call["m"], call["n"], call["k"], out=out, **options)
    if call.get("column_major_scales"):
        problem = with_column_major_scales(problem)
    machine = Machine(TARGETS[call["target"]], call["sms"], portable=call.get("portable", False))
    return [
        {"kernel": each.kernel.name, "cluster": each.kernel.cluster, "threads": each.kernel.threads, "grid": each.grid}
        for each in plan_gemm(problem, machine).launches
    ]


if __name__ == "__main__":
    released = json.loads((Path(__file__).with_name("files") / "tuning_plans.json").read_bytes())
    print(json.dumps({key: launches(plan["call"]) for key, plan in released.items()}))
