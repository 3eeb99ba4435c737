"""The line that says how much of a spec's epilogue its matmul kernel does."""

from __future__ import annotations

from mxgen.plan.calls import Sizes, matmul_call
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.select import choose, fusion
from mxgen.plan.variants import large_problem
from mxgen.spec import Spec
from mxgen.targets import Machine


def fusion_comment(spec: Spec, machine: Machine, sizes: Sizes | None = None) -> str:
    """For that call, or the large one. It names the epilogue as kernels do, so it holds none of the spec's text."""
    problem = matmul_call(spec, machine.target, sizes) if sizes else large_problem(spec, machine.target)
    found = fusion(problem, machine, choose(problem, machine))
    assert found is not None
    present = {"bias": True, "expression": spec.epilogue is not None, "cast": spec.quantized is not None}
    steps = [f"the {step}" for step, there in present.items() if there]
    count = {"factors": 0, "bias": 1, "expression": 1 + present["expression"], "all": len(steps)}[found[0]]
    fused, later = _listed(steps[:count]), _listed(steps[count:])
    rest = f"a pass finishes {later}" if later else "no pass follows"
    label = Epilogue.of(problem).label
    return (
        f"// Epilogue {label} at {problem.m}x{problem.n}x{problem.k}: the matmul fuses {fused or 'none of it'}; {rest}."
    )


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
