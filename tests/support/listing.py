"""The kernels of a spec, listed once for all the tests that want them. The shipped specs take seconds a target."""

import functools

from mxgen.plan.variants import spec_kernels
from mxgen.targets import machine_for


def listed_kernels(spec, target):
    """`spec_kernels`, for tests that leave the tuning files as they are."""
    return _listed(spec, machine_for(target, target.typical_sms))


@functools.cache
def _listed(spec, machine):
    return tuple(spec_kernels(spec, machine.target))
