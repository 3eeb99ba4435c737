"""Every exception that mxgen raises on purpose."""


class MxgenError(Exception):
    """Base of all mxgen errors."""


class ArgumentError(MxgenError, ValueError):
    """An argument has a value, shape or layout that cannot work."""


class ArgumentTypeError(MxgenError, TypeError):
    """An argument has the wrong type or dtype."""


class SpecError(ArgumentError):
    """A spec cannot be read, or asks for something that cannot be built."""


class CompileError(MxgenError, RuntimeError):
    """NVRTC is missing or refused a kernel, or compiling is switched off."""


class DeviceError(MxgenError, RuntimeError):
    """The driver or the GPU is missing or unsupported, or a driver call failed."""


class EmulationError(MxgenError):
    """The emulator has no compiler, or a kernel did not build, broke a rule of the hardware or deadlocked in it."""


class MxgenWarning(UserWarning):
    """mxgen carried on correctly, but more slowly than it could have."""


def checked_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}: got {value!r}, expected True or False")
    return value
