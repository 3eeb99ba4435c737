"""A parameter that keeps a weight's scales repacked, and shows everything but its layer the stored layout.

Any other use of it makes a stored copy, which then holds the truth: the layer reads the copy until nothing else does,
and repacks it again. The repacked scales never move, and writes are passed on to them, for graphs that read them.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import shared_cache
from torch.utils._python_dispatch import _disable_current_modes

from mxgen.errors import MxgenError
from mxgen.forking import delaying_forks
from mxgen.ops.qtensor import QTensor
from mxgen.ops.swizzle import unswizzle_scales

_lock = threading.RLock()
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_only_user(tensor: Tensor) -> bool:
    """Whether its memory is an allocation of its own, which no other tensor or process shares."""
    storage: Any = tensor.untyped_storage()
    return (
        torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor and `storage`
        and storage.resizable()
        and all(sent.cdata != storage._cdata for sent in list(shared_cache.values()))
    )


@contextlib.contextmanager
def changing_layout() -> Iterator[None]:
    """One thread at a time, on ordinary tensors, and unseen by the caller's modes."""
    with delaying_forks(), _lock, torch.inference_mode(False), torch.no_grad(), _disable_current_modes():
        yield


def _finish(tensor: Tensor) -> None:
    """A weight's readers on other streams have no reason to wait for this one."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """torch's `tree_map_only` leaves reference cycles, which would keep an alias alive until the next collection."""
    if type(value) in (tuple, list):
        return type(value)(_mapped(each, kind, change) for each in value)
    if type(value) is dict:
        return {key: _mapped(each, kind, change) for key, each in value.items()}
    return change(value) if isinstance(value, kind) else value


def _found(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _mapped(value, kind, found.append)
    return found


class _Scales(Tensor):
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter's successor by calling its class."""
        return torch.nn.Parameter(as_plain(data), requires_grad)


class RepackedScales(_Scales):
    """Has the shape and dtype of the stored scales."""

    repacked: Tensor
    stored: Tensor | None = None
    keeps_stored = False  # something has the stored copy's address and no tensor
    weight: QTensor | None = None  # around `repacked`; None once the parameter was given other memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, weight: QTensor) -> RepackedScales:
        repacked = weight.repack()
        _finish(repacked.scale)
        scales = cls._around(repacked.scale.view(torch.uint8), weight.scale.shape)
        scales.weight, scales._is_param = repacked, True  # type: ignore[attr-defined]
        return scales

    @classmethod
    def _around(cls, repacked: Tensor, shape: torch.Size) -> RepackedScales:
        scales = Tensor._make_wrapper_subclass(cls, shape, dtype=repacked.dtype, device=repacked.device)
        scales.repacked = repacked
        return scales

    def unpack(self) -> Tensor:
        """The stored copy, as a tensor whose writes are not passed on."""
        with changing_layout():
            if self.stored is None:
                if is_capturing(self):
                    raise MxgenError(
                        "a layer's repacked scales cannot be used as a parameter while a CUDA graph is captured: "
                        "use the layer or its weight, or set MXGEN_REPACK=0"
                    )
                stored = unswizzle_scales(self.repacked, *self.shape[-2:])
                _finish(stored)
                self.stored = stored
            return self.stored.detach()

    def pass_on(self) -> None:
        """Repacks the stored copy into the memory that graphs read."""
        with changing_layout():
            if self.stored is not None and (w := self.weight) is not None:
                plain = QTensor._wrap(w.data, self.stored.view(w.scale.dtype), w.format, None, "plain", w.k)
                # Through `data`, since a backward pass that saved these scales is as valid as before.
                self.repacked.data.copy_(plain.repack().scale.view(torch.uint8))

    def drop_stored(self) -> None:
        """Goes back to the repacked scales alone, if nothing else can see the stored copy."""
        if self.keeps_stored or (stored := self.stored) is None or not is_only_user(stored):
            return
        with changing_layout():
            if self.stored is stored and is_only_user(stored):
                self.pass_on()
                _finish(stored)
                self.stored = None

    def follow(self, codes: Tensor) -> None:
        """Takes the rows' tops from `codes` from now on."""
        if self.weight is not None and codes.device == self.device:
            self.weight.data = codes.view(self.weight.data.dtype)

    def move_to(self, stored: Tensor) -> None:
        self.stored, self.keeps_stored, self.weight = as_plain(stored).detach(), True, None

    def detach(self) -> Tensor:
        """Like `view`, it is not left to the dispatcher, which would turn the alias into a plain tensor."""
        return StoredAlias.of(self.unpack(), self) if type(self.repacked) is Tensor else super().detach()

    def view(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.detach().view(*arguments, **keywords)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.stored is None or not as_plain(value).is_set_to(self.stored):
            self.move_to(value)

    def data_ptr(self) -> int:
        self.keeps_stored = True
        return self.unpack().data_ptr()

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RepackedScales(shape {tuple(self.shape)}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(self.unpack(), requires_grad=False).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.nn.Parameter(self.unpack().clone(), requires_grad=False)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["repacked"] if self.stored is None else ["repacked", "stored"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], _: None, shape: torch.Size, __: Any) -> RepackedScales:
        scales = cls._around(inner["repacked"], shape)
        scales.stored = inner.get("stored")
        return scales

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        given = _found((arguments, keywords), cls)
        first = given[0]
        if type(first.repacked) is not Tensor:  # a compiler's stand-in
            if function is not torch.ops.aten.detach.default:
                raise MxgenError(f"{function}: traced code cannot use a layer's repacked scales; set MXGEN_REPACK=0")
            return cls.__tensor_unflatten__(vars(first), None, first.shape, None)
        plain, named = _mapped((arguments, keywords or {}), cls, cls.unpack)
        result = function(*plain, **named)
        broadcast = function.name() == "c10d::broadcast_"
        if broadcast:
            torch.distributed.Work.unbox(result[1]).wait()
        if broadcast or function._schema.is_mutable:
            for each in given:
                each.pass_on()
        return _mapped(result, Tensor, lambda view: StoredAlias.of(view, first)) if function.is_view else result


class StoredAlias(_Scales):
    """An ordinary view of a stored copy, whose writes also reach the repacked scales. Copies of it are plain."""

    _scales: RepackedScales

    @classmethod
    def of(cls, view: Tensor, scales: RepackedScales) -> Tensor:
        with torch.inference_mode(False):
            alias = Tensor._make_subclass(cls, view)
        alias._scales = scales
        return alias

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(as_plain(self), memo)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_dynamo_compiling():
                return function(*arguments, **keywords or {})
            given = [(each, each._version) for each in _found((arguments, keywords), cls)]
            result = function(*arguments, **keywords or {})
            broadcast = getattr(function, "__name__", None) == "broadcast"  # it leaves the version as it was
            if broadcast and isinstance(result, torch.distributed.Work):
                result.wait()
            for each, version in given:
                each._scales.keeps_stored |= is_capturing(each)
                if broadcast or each._version != version:
                    each._scales.pass_on()

            def watched(tensor: Tensor) -> Tensor:
                viewed = (each for each, _ in given if type(tensor) is Tensor and _is_alias_of(each, tensor))
                return next((cls.of(tensor, each._scales) for each in viewed), tensor)

            return result if function == Tensor._base.__get__ else _mapped(result, Tensor, watched)  # type: ignore[union-attr]


def as_plain(tensor: Tensor) -> Tensor:
    """The same scales in the same memory, for another owner."""
    if isinstance(tensor, RepackedScales):
        return tensor.unpack()
    if isinstance(tensor, StoredAlias):
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.detach()
    return tensor
