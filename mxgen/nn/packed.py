"""How a module holds packed weights: moving, saving and loading them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from mxgen.checkpoint.rows import global_scale_by_row, with_one_scale
from mxgen.checkpoint.stamp import Stamp, read_stamp, write_stamp
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import E4M3
from mxgen.nn.low_rank import LowRank, with_terms
from mxgen.nn.orientation import rows_first
from mxgen.nn.repacked_scales import RepackedScales, as_plain, changing_layout, is_capturing
from mxgen.nn.repacking import COMPILED, note_compiled, repack_if_unshared, should_repack
from mxgen.nn.watch import watch_for_libraries
from mxgen.ops.arguments import checked_zero_point
from mxgen.ops.cast import quantize, unswizzle_scales
from mxgen.ops.operators import is_traced
from mxgen.ops.qtensor import DTYPES, FORMATS, QTensor
from mxgen.ops.storage import format_name

PARTS = ("_data", "_scale", "_global_scale", "_zero_point")
"""What follows a weight's name in the names of its parameters. Only a format with zero points has the last."""

_RAW_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _stored_types(name: str) -> tuple[torch.dtype, torch.dtype]:
    format = FORMATS[name]
    assert format.scale is not None
    return DTYPES[format.element.name], DTYPES[format.scale.name]


def _refuse_assignment(name: str) -> NoReturn:
    raise ArgumentTypeError(f"{name}: got an assignment to a packed weight, expected a call of load_state_dict")


class PackedWeight(QTensor):
    """A layer's `weight`. Like the tensor that it replaces, it tells other libraries the dtype the layer works in."""

    dtype: torch.dtype
    _is_hf_initialized = True  # transformers gives weights without this flag their first values

    def __setattr__(self, name: str, value: object) -> None:
        if name in QTensor.__annotations__:  # each access makes a new view, so the layer would never see it
            _refuse_assignment(f"weight.{name}")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """Repacked scales are unpacked only for those who read them. Most callers want a dtype or a shape."""
        if name != "scale" or "_scales" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        scales = self._scales
        if isinstance(scales, RepackedScales) and scales.weight is None:  # the layer has moved on since
            scales = unswizzle_scales(scales.repacked, *scales.shape[-2:])
        return scales.view(_stored_types(self.format)[1])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if state.pop("_scales", None) is not None:
            state["scale"] = self.scale
        return state

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        # Its presence also keeps torch's fused transformer layers from reading the weight behind the layer's back.
        raise ArgumentTypeError(
            f"{getattr(function, '__name__', function)}: got a packed weight, expected a tensor; call the layer, "
            "use mxgen.dequantize, or leave the layer out with convert's skip="
        )


class PackedModule(torch.nn.Module):
    """Keeps a packed weight `w` as the frozen parameters `w_data`, `w_scale`, and any others of `PARTS`.

    They are parameters so that FSDP shards them and DDP sends them only once. They hold raw bits in integer dtypes so
    that neither `.to(dtype)` nor a mixed-precision policy can round them. A global scale is kept for every row, so
    that any new weight, fused from shards or not, fits the memory that a captured graph reads.
    """

    activation: str | None
    precision: str
    compute_dtype: torch.dtype
    _packed: dict[str, tuple[str, int]]  # each weight's format and K
    _views: dict[str, tuple[object, QTensor, object]]
    # Parts still to come, and their keys, after a load with strict=False, which may bring one shard at a time.
    _awaited: Mapping[str, str] = {}
    # Weights whose layout is settled until they get other memory, since a graph may have taken their address.
    _settled: frozenset[str] = frozenset()
    _scale_options: Mapping[str, Any] = {}  # for the cast of dense weights that are loaded later
    _low_rank: tuple[tuple[str, LowRank], ...] = ()  # adapters of the call under way, each with its weight's name

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_packed", ()):
            if not self._is_own_weight(name, value):
                _refuse_assignment(name)
        else:
            super().__setattr__(name, value)

    def _is_own_weight(self, name: str, value: object) -> bool:
        """peft assigns a layer its own weight when it takes some kinds of adapter off."""
        data = self.get_parameter(f"{name}_data")
        return isinstance(value, PackedWeight) and not data.is_meta and value.data.data_ptr() == data.data_ptr()

    def _start_packing(self, activation: str | None, precision: str, dtype: torch.dtype) -> None:
        self.activation, self.precision, self.compute_dtype = activation, precision, dtype
        self._packed, self._views = {}, {}
        watch_for_libraries()

    def _pack(self, name: str, weight: QTensor) -> None:
        """Puts `weight` in the place of the parameter `name`."""
        self._parameters.pop(name, None)
        self._packed[name] = (weight.format, weight.k)
        has_global = FORMATS[weight.format].scale == E4M3 or weight.global_scale is not None
        self._parameters[f"{name}_global_scale"] = None
        for suffix, bits in _stored_parts(weight, has_global).items():
            self._parameters[name + suffix] = torch.nn.Parameter(bits, requires_grad=False)

    def _qtensor(self, name: str) -> QTensor:
        """The weight for a forward pass."""
        return with_terms(self._view(name), name, self._low_rank) if self._low_rank else self._view(name)

    def _view(self, name: str) -> QTensor:
        if not is_traced() and (kept := self._kept_view(name)) is not None:
            return kept
        if self._awaited:
            self._refuse_partial_weight()
        parameters: dict[str, Any] = self._parameters
        data, scale, outer = (parameters[name + suffix] for suffix in ("_data", "_scale", "_global_scale"))
        if is_traced() or type(data) is not torch.nn.Parameter:
            return self._typed(name, data, self._lasting_scale(name), outer)
        stored = scale.stored  # another thread may have dropped it since
        return self._view(name) if stored is None else self._typed(name, data, stored, outer)

    def _kept_view(self, name: str) -> QTensor | None:
        """Making views in the real dtypes is slow, so calls that are not traced reuse them where they can."""
        parameters: dict[str, Any] = self._parameters
        data, scale = parameters[name + "_data"], parameters[name + "_scale"]
        outer = parameters[name + "_global_scale"]
        if self._awaited or type(data) is not torch.nn.Parameter:
            return None
        if type(scale) is RepackedScales:
            if scale.stored is not None:
                scale.keeps_stored |= is_capturing(scale)
                if self._packed[name] not in COMPILED:
                    scale.drop_stored()
                if scale.stored is not None:
                    return None
            scale = scale.repacked
        where = (id(data), data.data_ptr(), scale.data_ptr(), outer is None or outer.data_ptr())
        known = self._views.get(name)
        if known is not None and known[1].zero_point is not None:
            known = known if known[1].zero_point.data_ptr() == parameters[name + "_zero_point"].data_ptr() else None
        if known is None or known[0] != where:
            if name not in self._settled:
                del scale, known  # they would count as other users
                self._settle(name)
                return self._kept_view(name)
            # Offloading replaces the parameters after each call, and the views must not hold on to their memory.
            views = self._views
            forget = weakref.ref(data, lambda _: views.pop(name, None))
            with torch.inference_mode(False):
                known = views[name] = (where, self._typed(name, data, scale, outer), forget)
        return known[1]

    def _lasting_scale(self, name: str) -> torch.Tensor:
        """The tensor that holds the scales now, for a graph. It will stay where it is and follow each load."""
        scale: Any = self._parameters[name + "_scale"]
        is_repacked = isinstance(scale, RepackedScales)
        if is_repacked and scale.stored is None:
            return scale.repacked
        if torch.compiler.is_dynamo_compiling():
            note_compiled(*self._packed[name])
        elif is_repacked:
            scale.keeps_stored = True
        elif name not in self._settled:
            self._settled |= {name}
        return scale.stored if is_repacked else scale

    def _settle(self, name: str) -> None:
        """Chooses the layout, at the first eager call."""
        with changing_layout():
            if name in self._settled:
                return
            self._views.pop(name, None)
            data, key = self.get_parameter(name + "_data"), name + "_scale"
            parameters: dict[str, Any] = self._parameters
            if (
                self._packed[name] not in COMPILED
                and not getattr(vars(self).get("_hf_hook"), "offload", False)
                and should_repack(self._packed[name][0], data.dim() > 2, self.activation, self.precision, data.device)
            ):
                repack_if_unshared(parameters, key, lambda: self._typed(name, data, parameters[key], None))
            self._settled |= {name}

    @contextlib.contextmanager
    def _replacing_weights(self, *, keeping_identity: bool) -> Iterator[None]:
        """Shows torch plain parameters to load or move. Scales that stay where they were are repacked in place."""
        self._views.clear()
        parameters: dict[str, Any] = self._parameters
        before = {name: parameters[name + "_scale"] for name in self._packed}
        unpacked = {name for name, scale in before.items() if getattr(scale, "stored", None) is not None}
        for name, scale in before.items():
            if isinstance(scale, RepackedScales):
                with torch.inference_mode(False):
                    parameters[name + "_scale"] = torch.nn.Parameter(scale.unpack(), requires_grad=False)
        places = {name: _place(parameters[name + "_scale"]) for name in before}
        try:
            yield
        finally:
            for name, scale in before.items():
                key = name + "_scale"
                if _place(parameters[key]) != places[name]:
                    self._settled -= {name}
                    if keeping_identity and isinstance(scale, RepackedScales):
                        scale.move_to(parameters[key])
                elif isinstance(scale, RepackedScales):
                    parameters[key] = scale
                    scale.follow(parameters[name + "_data"])
                    if name not in unpacked or self._packed[name] not in COMPILED:
                        scale.drop_stored()
                    scale.pass_on()

    def _refuse_partial_weight(self) -> NoReturn:
        keys = ", ".join(self._awaited.values())
        raise ArgumentError(f"state_dict: got only some parts of a packed weight, expected {keys} to be loaded too")

    def _stamp(self, name: str) -> torch.Tensor:
        held = (self._parameters.get(part) is not None for part in (f"{name}_global_scale", "input_global_scale"))
        return write_stamp(Stamp(*self._packed[name], *held))

    def _typed(self, name: str, data: torch.Tensor, scale: torch.Tensor, outer: torch.Tensor | None) -> QTensor:
        format, k = self._packed[name]
        data_type, scale_type = _stored_types(format)
        outer = None if outer is None else outer.view(torch.float32)
        zeros = self._parameters.get(name + "_zero_point")
        zero_point = None if zeros is None else zeros.view(torch.uint8)
        return layer_weight(data.view(data_type), scale.view(scale_type), format, outer, k, zero_point)

    def _public(self, name: str) -> PackedWeight:
        if self._awaited:
            self._refuse_partial_weight()
        parameters: dict[str, Any] = self._parameters
        data, scale, outer = (parameters[name + suffix] for suffix in ("_data", "_scale", "_global_scale"))
        for_graph = is_traced() or is_capturing(data)
        lazy = not for_graph and isinstance(scale, RepackedScales) and scale.weight is not None
        held = self._lasting_scale(name) if for_graph else scale.repacked if lazy else scale
        weight, q = object.__new__(PackedWeight), self._typed(name, data, held, outer)
        for field in ("data", "scale", "format", "global_scale", "scale_layout", "k", "zero_point"):
            object.__setattr__(weight, field, getattr(q, field))  # unlike `vars`, every Dynamo traces this
        object.__setattr__(weight, "dtype", self.compute_dtype)
        if lazy:
            del vars(weight)["scale"]
            vars(weight).update(_scales=scale, scale_layout="plain")
        return weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)  # Module.type converts integers too
            return changed if tensor.is_floating_point() or changed.dtype == tensor.dtype else tensor.to(changed.device)

        with self._replacing_weights(keeping_identity=True):
            return super()._apply(keeping_bits, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_views": {}}
        state.pop("_settled", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in (self.activation, *(format for format, _ in self._packed.values())):
            if name is not None:
                format_name(name)  # a table's format may be new to this process
        watch_for_libraries()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._awaited:
            self._refuse_partial_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._packed:
            destination[f"{prefix}{name}_format"] = self._stamp(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes what `state_dict()` gives, or under a weight's own name a QTensor or a tensor to quantise."""
        missing_keys = rest[2]
        for name in self._packed:
            key = prefix + name
            stamp = state_dict.pop(f"{key}_format", None)
            if stamp is not None and getattr(state_dict.get(key), "shape", None) == (1,):
                del state_dict[key]  # the placeholder that `save_pretrained` writes
            if key in state_dict:
                parts = self._incoming(name, key, state_dict.pop(key))
                state_dict.update({key + suffix: bits for suffix, bits in parts.items()})
            elif stamp is None:
                missing_keys.append(f"{key}_format")
            else:
                self._check_stamp(name, key, read_stamp(f"{key}_format", stamp))
            if f"{key}_global_scale" in state_dict:
                self._check_room(name, key)
            if f"{key}_zero_point" in state_dict and f"{name}_zero_point" not in self._parameters:
                raise ArgumentError(f"{key}: got zero points, expected none for {self._packed[name][0]}")
        for name in self._packed:
            self._count_parts(name, prefix, state_dict)
            if (key := f"{prefix}{name}_scale") in state_dict:
                state_dict[key] = as_plain(state_dict[key])
        with self._replacing_weights(keeping_identity=False):
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_stamp(self, name: str, key: str, saved: Stamp) -> None:
        format, k = self._packed[name]
        if (saved.format, saved.k) != (format, k):
            raise ArgumentError(f"{key}: got {saved.format} with K = {saved.k}, expected {format} with K = {k}")
        if saved.global_scale:
            self._check_room(name, key)

    def _check_room(self, name: str, key: str) -> None:
        if self._parameters[f"{name}_global_scale"] is None:
            format = self._packed[name][0]
            raise ArgumentError(f"{key}: got a global scale, expected none: this {format} layer has no room for one")

    def _count_parts(self, name: str, prefix: str, state_dict: dict[str, Any]) -> None:
        """New codes under old scales are neither weight, so the layer refuses to work until the rest has come."""
        names = (name + suffix for suffix in PARTS)
        parts = {part: prefix + part for part in names if self._parameters.get(part) is not None}
        if any(key in state_dict for key in parts.values()):
            under_way = any(part in self._awaited for part in parts)
            awaited = self._awaited if under_way else {**self._awaited, **parts}
            self._awaited = {part: key for part, key in awaited.items() if prefix + part not in state_dict}

    def _incoming(self, name: str, key: str, weight: object) -> dict[str, torch.Tensor]:
        format, k = self._packed[name]
        data = self.get_parameter(f"{name}_data")
        if isinstance(weight, torch.Tensor):
            dense = rows_first(self, weight if data.is_meta else weight.to(data.device))
            weight = quantize_weight(dense, format, **self._scale_options)
        if not isinstance(weight, QTensor):
            raise ArgumentTypeError(f"{key}: got {type(weight).__name__}, expected a QTensor or a tensor")
        shape, weight = (*data.shape[:-1], k), with_one_scale(weight) if FORMATS[format].group == "tensor" else weight
        if tuple(weight.shape) != shape or _grouping(weight.format, shape) != _grouping(format, shape):
            raise ArgumentError(
                f"{key}: got {weight.format} of shape {tuple(weight.shape)}, expected {format} of shape {shape}"
            )
        if weight.global_scale is not None:
            self._check_room(name, key)
        return _stored_parts(weight, self._parameters[f"{name}_global_scale"] is not None)


def layer_weight(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: str,
    global_scale: torch.Tensor | None,
    k: int,
    zero_point: torch.Tensor | None = None,
) -> QTensor:
    """From a layer's parts in their real dtypes. Its scales are plain, or repacked and then one axis short."""
    layout = "repacked" if scale.dim() < data.dim() else "plain"
    return QTensor._wrap(data, scale, format, global_scale, layout, k, zero_point)


def _place(tensor: torch.Tensor) -> object:
    return (tensor.device, tensor.data_ptr()) if type(tensor) is torch.nn.Parameter else id(tensor)


def quantize_weight(
    weight: torch.Tensor, format: str, global_scale: torch.Tensor | None = None, **options: Any
) -> QTensor:
    """`quantize`, with a global scale for each expert of a stack."""
    per_matrix = weight.dim() > 2 and FORMATS[format].scale == E4M3
    outer = None if global_scale is None else global_scale.to(weight.device)
    return quantize(weight.detach(), format, global_scale="per_matrix" if per_matrix else outer, **options)


def _grouping(format: str, shape: tuple[int, ...]) -> tuple[object, ...]:
    """What a format means at one shape. On a small matrix, formats with different groups can be the same."""
    found, (rows, k) = FORMATS[format], shape[-2:]
    return found.element, found.scale, found.zero_point, min(found.group_rows or rows, rows), min(found.group_k or k, k)


def _stored_parts(weight: QTensor, has_global: bool) -> dict[str, torch.Tensor]:
    format, scale = FORMATS[weight.format], as_plain(weight.scale)
    *stack, rows, k = weight.shape
    if weight.scale_layout != "plain":
        scale = unswizzle_scales(scale.view(*stack, -1), *format.scale_shape(rows, k))
    parts = {
        "_data": weight.data.view(torch.uint8),
        "_scale": scale.view(_RAW_TYPES[scale.element_size()]),
    }
    if (zero_point := checked_zero_point("zero_point", weight.zero_point, format, scale)) is not None:
        parts["_zero_point"] = zero_point
    if has_global:
        parts["_global_scale"] = global_scale_by_row(weight).view(torch.int32)
    return {suffix: bits.detach().contiguous() for suffix, bits in parts.items()}
