"""A call's launches and the reasons for them, as plain values and as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mxgen.plan.calls import Sizes, layer_call, matmul_call, plan_call, shape_text
from mxgen.plan.gemm.reasons import Choice, explain_gemm
from mxgen.plan.moe.select import explain_moe
from mxgen.plan.program import WORKSPACE, Argument, Launch, Long, Pointer, Program, TensorMap
from mxgen.spec import Spec
from mxgen.targets import Machine

SHOWN_ESTIMATES = 6


@dataclass(frozen=True)
class KernelLaunch:
    """`arguments` is the kernel's `Params` struct. A pointer is its buffer's name, as in "workspace+128", or None."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    cluster: int
    shared_bytes: int
    arguments: dict[str, object]
    tensor_maps: dict[str, dict[str, object]]  # among its members, each with the fields of `TensorMap`
    constants: dict[str, int]  # members that are compiled in

    @classmethod
    def of(cls, launch: Launch) -> KernelLaunch:
        kernel, values = launch.kernel, {param.name: value for param, value in launch.bound()}
        maps = {name: each for name, each in values.items() if isinstance(each, TensorMap)}
        return cls(
            kernel.name,
            launch.grid,
            kernel.threads,
            kernel.cluster,
            kernel.shared_bytes,
            {name: _plain(value) for name, value in values.items() if name not in maps},
            {name: vars(each) | {"base": _plain(each.base)} for name, each in maps.items()},
            dict(kernel.constants),
        )


@dataclass(frozen=True)
class Launches:
    """A sequence in stream order. `workspace` has the offset and bytes of each part, by the first argument into it."""

    call: str
    launches: tuple[KernelLaunch, ...]
    workspace_bytes: int
    workspace: dict[str, tuple[int, int]]
    choices: tuple[Choice, ...]  # one for each matmul

    def __len__(self) -> int:
        return len(self.launches)

    def __getitem__(self, index: int) -> KernelLaunch:
        return self.launches[index]

    def __iter__(self) -> Iterator[KernelLaunch]:
        return iter(self.launches)

    def __str__(self) -> str:
        workspace = f"{self.workspace_bytes} bytes of workspace" if self.workspace_bytes else "no workspace"
        parts = {name: f"{nbytes} bytes at offset {offset}" for name, (offset, nbytes) in self.workspace.items()}
        blocks = [[f"{self.call}: {len(self)} launch{'es' * (len(self) != 1)}, {workspace}", *_columns(parts)]]
        blocks += [list(_choice_lines(choice)) for choice in self.choices]
        blocks += [list(_launch_lines(number, launch)) for number, launch in enumerate(self, 1)]
        return "\n\n".join("\n".join(lines) for lines in blocks)


def _plain(value: Argument) -> object:
    if isinstance(value, Pointer):
        return value.buffer and value.buffer.name + f"+{value.offset}" * bool(value.offset)
    return value.value if isinstance(value, Long) else value


def _columns(rows: Mapping[str, object], indent: int = 2) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"{' ' * indent}{name:{width}}  {'null' if value is None else value}" for name, value in rows.items()]


def _choice_lines(choice: Choice) -> Iterator[str]:
    yield f"The {choice.matmul} is {choice.config}"
    yield f"  {choice.reason}"
    if choice.copies_weights:
        yield "  Every call first copies all the weights to the workspace."
    shown = [name for rank, name in enumerate(choice.estimates) if rank < SHOWN_ESTIMATES or name == choice.config]
    yield f"  Estimated cycles, for {len(shown)} of {len(choice.estimates)} configs:"
    yield from _columns({name: choice.estimates[name] for name in shown}, 4)
    if choice.left_out:
        yield "  Families that were not weighed:"
    for reason in dict.fromkeys(choice.left_out.values()):
        yield f"    {', '.join(name for name, own in choice.left_out.items() if own == reason)}: {reason}"


def _launch_lines(number: int, launch: KernelLaunch) -> Iterator[str]:
    clusters = f" in clusters of {launch.cluster}" * (launch.cluster > 1)
    yield f"Launch {number}: {launch.name}"
    yield f"  grid {launch.grid}{clusters}, {launch.threads} threads, {launch.shared_bytes} bytes of shared memory"
    maps = {
        name: "tensor map: "
        + (", ".join(f"{key} {value}" for key, value in each.items()) if each["base"] else "unused")
        for name, each in launch.tensor_maps.items()
    }
    constants = {name: f"{value}, compiled in" for name, value in launch.constants.items()}
    yield from _columns({**maps, **constants, **launch.arguments})


def _workspace_parts(program: Program) -> dict[str, tuple[int, int]]:
    """`Program.scratch` gives each part a buffer that ends where the part does."""
    first: dict[int, tuple[str, int]] = {}
    for number, launch in enumerate(program.launches, 1):
        for param, value in launch.bound():
            pointer = value.base if isinstance(value, TensorMap) else value
            if isinstance(pointer, Pointer) and pointer.buffer and pointer.buffer.name == WORKSPACE:
                name, offset = first.get(pointer.buffer.nbytes, (f"{param.name} of launch {number}", pointer.offset))
                first[pointer.buffer.nbytes] = name, min(offset, pointer.offset)
    return {name: (offset, end - offset) for end, (name, offset) in sorted(first.items())}


def describe_call(spec: Spec, machine: Machine, sizes: Sizes) -> Launches:
    program, choices = plan_call(spec, machine, sizes), []
    if spec.is_matmul:
        choices = [explain_gemm(matmul_call(spec, machine.target, sizes), machine)]
    elif spec.op == "moe":
        choices = explain_moe(layer_call(spec, sizes), machine)
    return Launches(
        f"{spec.name} at {shape_text(sizes)} on {machine.target.name} with {machine.sms} SMs",
        tuple(map(KernelLaunch.of, program.launches)),
        program.workspace_bytes,
        _workspace_parts(program),
        tuple(choices),
    )
