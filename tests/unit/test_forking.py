"""A child that is forked while another thread is at work in mxgen can do the same work."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import faulthandler, functools, os, signal, sys, threading, time
import mxgen

faulthandler.register(signal.SIGALRM, chain=True)
source = 'extern "C" __global__ void store_{0}(float* p) {{ *p = {0}; }}'.format


def fork(work, seconds=15):
    if child := os.fork():
        return child
    signal.alarm(seconds)
    work()
    os._exit(0)


def fork_at(reached, work):
    "Forks as soon as another thread, doing `work`, runs a line in a frame of which `reached` is true."
    there = threading.Event()

    def trace(frame, *_):
        if there.is_set():
            return None
        if reached(frame):
            there.set()
            time.sleep(0.3)
        return trace

    thread = threading.Thread(target=lambda: (sys.settrace(trace), work()))
    thread.start()
    assert there.wait(60)
    status = os.waitpid(fork(work, 30), 0)[1]
    thread.join()
    return status
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("MXGEN_NO_COMPILE", raising=False)

    def run(code):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(code)]
        child = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert (child.returncode, child.stderr) == (0, "")
        return child.stdout.split()

    return run


@pytest.mark.parametrize("function", ["compile_source", "to_ptx"])
def test_while_threads_are_inside_nvrtc(run, function):
    statuses = run(f"""
        import itertools
        from mxgen.compiler import {function} as compile
        numbers, done = itertools.count(), threading.Event()

        def work():
            while not done.is_set():
                compile(source(next(numbers)), "sm_90a")

        for _ in range(3):
            threading.Thread(target=work).start()
        children = []
        for n in range(12):
            time.sleep(0.013)
            children.append(fork(lambda: compile(source(10**6 + n), "sm_90a")))
        done.set()
        print(*(os.waitpid(child, 0)[1] for child in children))
    """)
    assert statuses == ["0"] * 12


IMPORTING_BINDINGS = "frame.f_globals['__name__'] == 'cuda.bindings'"

# What is set up, the work, and the frame in which it holds a lock.
HOLDING = {
    "the import of the bindings, to compile": (
        "from mxgen import compiler",
        "compiler.compile_source(source(1), 'sm_90a')",
        IMPORTING_BINDINGS,
    ),
    "the import of the bindings, for a version": (
        "from mxgen import compiler",
        "compiler.nvrtc_version()",
        IMPORTING_BINDINGS,
    ),
    "an import on first use": (
        "",
        "mxgen.reference",
        "frame.f_globals['__name__'] == 'mxgen.reference'",
    ),
    "jinja's table of templates": (
        "op = mxgen.load('dequantize_mxfp4')",
        "op.source('sm_90')",
        "frame.f_code.co_qualname == 'LRUCache.__setitem__' and frame.f_locals['self']._wlock.locked()",
    ),
    "a cached property of a plan": (
        "op = mxgen.load('fp8_row_bf16')",
        "op.kernels('sm_90')",
        "frame.f_back.f_code is functools.cached_property.__get__.__code__",
    ),
    "the store's own": (
        "from mxgen.compiler import store; os.environ['MXGEN_CACHE_DIR'] = os.devnull\n"
        "import warnings; warnings.simplefilter('ignore')",
        "store.Store('kernels').put('key', b'')",
        "store._lock.locked()",
    ),
}


@pytest.mark.parametrize("lock", HOLDING)
def test_while_a_thread_holds_a_lock(run, lock):
    setup, work, reached = HOLDING[lock]
    assert run(f"{setup}\nprint(fork_at(lambda frame: {reached}, lambda: {work}))") == ["0"]


def test_threads_that_fork_from_inside_wait_neither_for_themselves_nor_for_each_other(run):
    statuses = run("""
        from mxgen.compiler import nvrtc_version
        from mxgen.forking import delaying_forks
        from concurrent.futures import ThreadPoolExecutor
        both = threading.Barrier(2)

        def work(_):
            with delaying_forks():
                both.wait()
                return os.waitpid(fork(nvrtc_version), 0)[1]

        print(*ThreadPoolExecutor(2).map(work, range(2)))
    """)
    assert statuses == ["0", "0"]


def test_a_fork_waits_for_a_thread_that_logs(run):
    statuses = run("""
        from mxgen.forking import delaying_forks
        import logging

        @delaying_forks()
        def work():
            logging.getLogger("any")

        print(fork_at(lambda frame: frame.f_code.co_name == "work", work))
    """)
    assert statuses == ["0"]
