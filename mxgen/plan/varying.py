"""Plans a call for a whole range of M at once, with the ordinary planners.

They are given a `Varying` for M, which holds a value for each M and computes on them all. Whenever a planner decides
something from one, it gets the answer for the M that was asked for, and those with another answer drop out. So for each
M that is left, the program is exactly the one that planning that M alone would give.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mxgen.plan.program import Buffer, Launch, Long, Pointer, Program, TensorMap


@dataclass
class _Trace:
    asked: int  # an index into the range
    left: np.ndarray  # for each M, whether all answers so far hold for it

    def answer(self, values: np.ndarray) -> Any:
        self.left &= values == values[self.asked]
        return values[self.asked].item()


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | Varying):
            return operation(other, int(self)) if reflected else operation(int(self), other)
        operands: tuple[Any, Any] = self.values, other.values if isinstance(other, Varying) else other
        left, right = reversed(operands) if reflected else operands
        if operation in (operator.floordiv, operator.mod) and not np.all(right):
            if not self._trace.answer(np.broadcast_to(right != 0, self.values.shape)):
                raise ZeroDivisionError
            right = np.where(right, right, 1)
        return Varying(self._trace, operation(left, right))

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float | Varying):
            return NotImplemented
        return self._trace.answer(operation(self.values, other.values if isinstance(other, Varying) else other))

    return method


class Varying:
    """An integer for each M of a range. It cannot be hashed, so it reaches no cache and no kernel's source."""

    __slots__ = ("_trace", "values")

    def __init__(self, trace: _Trace, values: np.ndarray) -> None:
        self._trace, self.values = trace, values

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Varying:
        return Varying(self._trace, -self.values)

    def __abs__(self) -> Varying:
        return Varying(self._trace, abs(self.values))

    def __bool__(self) -> bool:
        return self._trace.answer(self.values != 0)

    def __index__(self) -> int:
        return self._trace.answer(self.values)

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        return self._trace.answer(np.frexp(self.values)[1])


@dataclass(frozen=True)
class RangePlan:
    """`program` serves each M of `served`. Its integers may be `Varying`, and then hold a value for each of `rows`."""

    program: Program
    rows: range
    served: list[int]

    @classmethod
    def of(cls, program_at: Callable[[int], Program], rows: range, m: int) -> RangePlan:
        """Serves `m`, and all others of `rows` for which the planner decides the same."""
        trace, every = _Trace(rows.index(m), np.ones(len(rows), bool)), np.arange(rows.start, rows.stop)
        program = program_at(cast(int, Varying(trace, every)) if len(rows) > 1 else m)
        return cls(program, rows, every[trace.left].tolist())

    def workspace_bytes(self, m: int) -> int:
        return _resolved(self.program.workspace_bytes, m - self.rows.start)

    def at(self, m: int) -> Program:
        program = self.program
        return Program(program.machine, *_resolved((program.launches, program.workspace_bytes), self.rows.index(m)))


def _resolved(value: Any, index: int) -> Any:
    if isinstance(value, Varying):
        return value.values[index].item()
    if isinstance(value, (tuple, list)):
        return type(value)([_resolved(each, index) for each in value])
    if isinstance(value, (Launch, Long, Pointer, Buffer, TensorMap)):
        return type(value)(*[_resolved(each, index) for each in vars(value).values()])
    return value
