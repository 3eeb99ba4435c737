"""`python -m tests.support.mock_driver.exported LIBRARY JOBS` launches exports and Python's programs on the mock.

JOBS is a pickle of (name, its buffers' names, m, the op's program). Out comes one of what the driver got from each.
"""

import ctypes
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mxgen.plan.program import WORKSPACE
from mxgen.runtime import driver, gpu
from tests.support.mock_driver.cases import launches, use_mock_images

STREAM = 2**45


def logged():
    return launches() if os.path.exists(os.environ["MOCK_LOG"]) else []


def from_c(library, name, m, addresses, workspace_bytes=None):
    """Its status, and its launches. It runs in a new thread, which has no context yet."""
    needed = library[f"{name}_workspace_bytes"]
    needed.restype = ctypes.c_size_t
    words = (*addresses.values(), needed() if workspace_bytes is None else workspace_bytes)
    arguments = m, (ctypes.c_uint64 * len(words))(*words), ctypes.c_void_p(STREAM)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(library[f"{name}_launch"], *arguments).result(), logged()


def from_python(program, addresses):
    gpu.Gpu(0, program.machine).prepare(program, list(addresses))(STREAM, list(addresses.values()))
    return 0, logged()


def run(library, name, buffers, m, program, *, moved=(), workspace_bytes=None, variables=()):
    """`moved` gives some buffers another address. With no program, only the export runs."""
    addresses = {buffer: 0x7F00_0000_0000 + (index << 36) for index, buffer in enumerate((*buffers, WORKSPACE))}
    addresses |= {buffer: addresses.get(base, 0) + offset for buffer, (base, offset) in dict(moved).items()}
    before = dict(os.environ)
    os.environ.update(variables)
    driver.start.cache_clear()
    results = from_c(library, name, m, addresses, workspace_bytes), program and from_python(program, addresses)
    os.environ.clear()
    os.environ.update(before)
    return results


if __name__ == "__main__":
    use_mock_images()
    loaded, jobs = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2])
    jobs.write_bytes(pickle.dumps([run(loaded, *job, **options) for *job, options in pickle.loads(jobs.read_bytes())]))
