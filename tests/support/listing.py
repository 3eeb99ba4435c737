"""The kernels of a spec, listed once for all the tests that want them. The shipped specs take seconds a target."""

import collections
import functools

from mxgen import resources
from mxgen.plan.variants import spec_kernels
from mxgen.spec import find_specs
from mxgen.targets import machine_for

SOAKED_TARGETS = ("sm_80", "sm_90", "sm_100", "sm_120")
"""The soak's tests list their kernels anyway. They also check that those fit, so that only one process lists them."""


def listed_kernels(spec, target):
    """`spec_kernels`, for tests that leave the tuning files as they are."""
    return _listed(spec, machine_for(target, target.typical_sms))


@functools.cache
def _listed(spec, machine):
    return tuple(spec_kernels(spec, machine.target))


def assert_shipped_kernels_fit(target):
    """And that a name picks out one kernel."""
    specs, errors = find_specs([str(resources.SPECS)])
    assert specs and not errors
    for spec in specs:
        kernels = listed_kernels(spec, target)
        assert kernels, spec.name
        too_large = [k.name for k in kernels if k.shared_bytes > target.shared_bytes or k.threads > 1024]
        assert not too_large, too_large
    names = collections.Counter(k.name for k in {kernel for spec in specs for kernel in listed_kernels(spec, target)})
    shared = [name for name, count in names.items() if count > 1]
    assert not shared, shared
