"""A device that keeps its programs and runs none."""

from mxgen.plan.program import Pointer, TensorMap


class Recorder:
    def __init__(self, machine):
        self.machine, self.programs = machine, []

    def prepare(self, program, buffers):
        self.programs.append(program)
        return lambda *_: None


def outline(program):
    """All but the buffers' sizes and alignments."""

    def plain(value):
        if isinstance(value, TensorMap):
            return plain(value.base), value.shape, value.strides, value.box
        return (value.buffer and value.buffer.name, value.offset) if isinstance(value, Pointer) else value

    return program.workspace_bytes, [
        (each.kernel, each.grid, {param.name: plain(value) for param, value in each.bound()})
        for each in program.launches
    ]
