"""The cache never fails a call and never serves a wrong binary."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mxgen import CompileError, MxgenWarning, compiler
from mxgen.compiler import Binary, Store, compile_source, nvrtc
from mxgen.compiler.cache import KERNELS, cache_key
from mxgen.compiler.store import NAMES
from tests.support.timing import taking_under

ARCH = "sm_90a"
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def source(value=1):
    return f'extern "C" __global__ void store_{value}(float* p) {{ *p = {value}; }}'


def entry(value=1):
    return KERNELS.path(cache_key(source(value), ARCH))


def start(code):
    """A child process that has `compile_source`, `source` and `ARCH`."""
    prelude = f"""
        import os, sys, warnings
        from mxgen.compiler import compile_source
        ARCH = {ARCH!r}
        source = lambda n=1: {source(987)!r}.replace("987", str(n))
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(code)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(code):
    child = start(code)
    out, err = child.communicate()
    assert child.returncode == 0, err
    return out, err


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MXGEN_NO_COMPILE", raising=False)
    monkeypatch.delenv("MXGEN_CACHE_LIMIT_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The sources that reached NVRTC."""
    seen, real = [], nvrtc.to_binary
    monkeypatch.setattr(nvrtc, "to_binary", lambda text, arch: seen.append(text) or real(text, arch))
    return seen


def test_a_hit_equals_the_compile_and_is_quick(compiles):
    first = compile_source(source(), ARCH)
    with taking_under(0.02):
        second = compile_source(source(), ARCH)
    assert second == first and len(compiles) == 1
    assert first.cubin.startswith(b"\x7fELF") and first.entries == ["store_1"]
    assert first.registers > 0 and (first.spill_bytes, first.stack_bytes, first.notes) == (0, 0, [])


def test_spills_and_notes_are_reported():
    crowded = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* p) {
        float v[64];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = p[i];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) p[63 - i] = v[i]; }"""
    binary = compile_source(crowded, ARCH)
    assert binary.spill_bytes > 0 and binary.stack_bytes > 0
    ignored = 'extern "C" __global__ void k() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }'
    assert "setmaxnreg" in compile_source(ignored, ARCH).notes[0]


def test_arithmetic_is_exact():
    ptx = compiler.to_ptx('extern "C" __global__ void k(float* p) { p[0] = p[1] / p[2]; }', ARCH)
    assert "div.rn.f32" in ptx and ".ftz" not in ptx


@pytest.mark.parametrize(("body", "quoted"), [("oops = 1;", "oops = 1;"), ('asm("nope.b32;");', "nope.b32;")])
def test_a_failed_compile_quotes_the_line_and_stores_nothing(body, quoted):
    with pytest.raises(CompileError, match=f"(?s)refused broken for {ARCH}.*{quoted}"):
        compile_source(f'extern "C" __global__ void broken() {{ {body} }}', ARCH)
    assert KERNELS.entries() == []


def test_the_key_holds_source_target_options_and_nvrtc(compiles, monkeypatch):
    compile_source(source(), ARCH)
    compile_source(source() + " ", ARCH)
    assert compile_source(source(), "sm_80").arch == "sm_80"
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-lineinfo"))
    compile_source(source(), ARCH)
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (13, 99))
    compile_source(source(), ARCH)
    assert len(compiles) == len(KERNELS.entries()) == 5


def test_sixteen_processes_leave_one_entry():
    out, err = run("""
        from mxgen.compiler import nvrtc_version
        nvrtc_version()
        gate, opener = os.pipe()
        for _ in range(16):
            if not os.fork():
                os.close(opener)
                os.read(gate, 1)
                os.write(1, compile_source(source(), ARCH).cubin.hex().encode()[:2000] + b"\\n")
                os._exit(0)
        os.close(opener)
        assert [os.wait()[1] for _ in range(16)] == [0] * 16
    """)
    assert err == "" and list(KERNELS.folder.iterdir()) == [entry()]
    assert out.split() == [compile_source(source(), ARCH).cubin.hex()[:2000]] * 16


def test_threads_get_their_own_kernels():
    values = [1, 2, 3] * 4
    with ThreadPoolExecutor(6) as pool:
        binaries = list(pool.map(lambda n: compile_source(source(n), ARCH), values))
    assert [binary.entries for binary in binaries] == [[f"store_{n}"] for n in values]
    assert len(list(KERNELS.folder.iterdir())) == 3


def test_a_kill_at_every_line_of_a_write_leaves_the_old_entry_or_the_new():
    out, _ = run("""
        import itertools, signal
        from mxgen.compiler import Store
        store, old, new = Store("kernels"), b"old" * 9999, b"new" * 9999
        for fatal in itertools.count():
            store.put("key", old)
            if not os.fork():
                lines = itertools.count()
                def trace(frame, *_):
                    if "compiler" in frame.f_code.co_filename and next(lines) == fatal:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return trace if frame.f_code.co_name != "_trim" and frame.f_code.co_name != "_files" else None
                sys.settrace(trace)
                store.put("key", new)
                os._exit(0)
            killed = os.wait()[1]
            print({old: "old", new: "new"}[store.get("key")])
            if not killed:
                break
    """)
    states = out.split()
    assert len(states) > 20 and states == sorted(states, reverse=True) and set(states) == {"old", "new"}


def test_a_write_cut_short_by_a_kill_is_never_read_and_is_swept_up(compiles):
    child = start("""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        sys.dont_write_bytecode = True
        compile_source(source(), ARCH)
    """)
    child.communicate()
    (remains,) = KERNELS.folder.iterdir()
    assert child.returncode == -signal.SIGXFSZ and remains.stat().st_size == 1000
    os.utime(remains, (0, 0))
    assert compile_source(source(), ARCH).entries == ["store_1"] and len(compiles) == 1
    assert list(KERNELS.folder.iterdir()) == [entry()]


def flip(path, index):
    data = bytearray(path.read_bytes())
    data[index] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a bit of the log": lambda path: flip(path, 60),
    "a bit of the cubin": lambda path: flip(path, -500),
    "another kernel's entry": lambda path: shutil.copy(entry(2), path),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a dead link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "open to all": lambda path: path.chmod(0o666),
    "the whole cache gone": lambda path: shutil.rmtree(path.parents[1]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_repaired(damage, compiles):
    right, _ = (compile_source(source(n), ARCH) for n in (1, 2))
    DAMAGE[damage](entry())
    assert [compile_source(source(), ARCH).cubin for _ in range(2)] == [right.cubin] * 2
    assert len(compiles) == 3


def test_a_full_disk_warns_once_and_leaves_nothing():
    out, err = run("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        sys.dont_write_bytecode = True
        warnings.simplefilter("always")
        first = [compile_source(source(n), ARCH) for n in (1, 2)]
        os.environ["MXGEN_NO_COMPILE"] = "1"
        print(first == [compile_source(source(n), ARCH) for n in (1, 2)], *first[1].entries)
    """)
    assert out == "True store_2\n" and err.count("MxgenWarning:") == 1 and "MXGEN_CACHE_DIR" in err
    assert list(KERNELS.folder.iterdir()) == []


def test_a_read_only_cache_is_used_and_warns_once(monkeypatch):
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users
        monkeypatch.setenv("MXGEN_CACHE_DIR", top)
        compile_source(source(), ARCH)
        for path, mode in ((entry(), 0o444), (KERNELS.folder, 0o555), (Path(top), 0o555)):
            path.chmod(mode)
        out, err = run(f"""
            from mxgen.compiler import nvrtc
            nvrtc.to_binary(source(9), ARCH)  # loads all that NVRTC needs while it is still within reach
            if os.geteuid() == 0:  # root may write anywhere
                os.seteuid({NOBODY})
            warnings.simplefilter("always")
            os.environ["MXGEN_NO_COMPILE"] = "1"
            print(*compile_source(source(1), ARCH).entries)
            del os.environ["MXGEN_NO_COMPILE"]
            print(*(compile_source(source(n), ARCH).entries[0] for n in (2, 3)))
        """)
        assert out.split() == ["store_1", "store_2", "store_3"] and err.count("MxgenWarning:") == 1
        assert list(KERNELS.folder.iterdir()) == [entry()]


def test_a_file_in_the_folders_place(folder, compiles):
    folder.write_text("mine")
    with pytest.warns(MxgenWarning, match="cannot write") as caught:
        assert compile_source(source(), ARCH) == compile_source(source(), ARCH)
    assert len(caught) == len(compiles) == 1 and folder.read_text() == "mine"


def test_the_limit_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "0.35")
    store = Store("kernels")
    for age, key in enumerate("abc"):
        store.put(key, bytes(100_000))
        os.utime(store.path(key), (age, age))
    (store.folder / "notes.txt").write_bytes(bytes(500_000))
    store.get("a")
    store.put("d", bytes(100_000))
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]
    assert store.clear() == 3 and [path.name for path in store.folder.iterdir()] == ["notes.txt"]


def used(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def test_the_limit_is_for_all_the_stores_together(folder, monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "1")
    for key in "abcdefgh":
        for name in NAMES:
            Store(name).put(key, bytes(100_000))
            assert used(folder) <= 2**20
    assert all(Store(name).get("h") for name in NAMES)


def test_64_writers_that_all_saw_an_empty_cache_leave_it_near_its_limit(folder, monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "4")
    run("""
        from mxgen.compiler import Store
        store, (gate, opener), (ready, waiting) = Store("kernels"), os.pipe(), os.pipe()
        for writer in range(64):
            if not os.fork():
                os.close(opener)
                store.put(str(writer), b"")
                os.close(waiting)
                os.read(gate, 1)
                for n in range(12):
                    store.put(f"{writer} {n}", bytes(20_000))
                os._exit(0)
        os.close(waiting)
        os.read(ready, 1)
        os.close(opener)
        assert [os.wait()[1] for _ in range(64)] == [0] * 64
    """)
    assert 2 * 2**20 < used(folder) < 5 * 2**20


def test_a_roomy_cache_is_seldom_listed(monkeypatch):
    listed, real = [], Store.entries
    monkeypatch.setattr(Store, "entries", lambda store: listed.append(store.name) or real(store))
    for n in range(100):
        KERNELS.put(str(n), bytes(1000))
    assert 1 <= listed.count("kernels") < 5


def test_no_limit_fails_a_call(monkeypatch):
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "0")
    assert compile_source(source(), ARCH).cubin and KERNELS.entries() == []


@pytest.mark.parametrize("limit", ["lots", "1e308"])
def test_a_wrong_limit_is_reported(monkeypatch, limit):
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", limit)
    with pytest.warns(MxgenWarning, match=f"MXGEN_CACHE_LIMIT_MB: got '{limit}'"):
        assert compile_source(source(), ARCH).cubin and entry().exists()


@pytest.mark.parametrize("umask", [0, 0o077])
def test_only_the_owner_may_write_and_only_roots_entries_are_public(folder, umask):
    before = os.umask(umask)
    try:
        compile_source(source(), ARCH)
    finally:
        os.umask(before)
    modes = [0o700, 0o700, 0o600] if os.geteuid() else [0o755, 0o755, 0o644]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, KERNELS.folder, entry())] == modes
    KERNELS.folder.chmod(0o777)
    compile_source(source(2), ARCH)
    assert stat.S_IMODE(KERNELS.folder.stat().st_mode) == modes[1]


@as_root
def test_another_users_cubin_is_not_run():
    KERNELS.put(cache_key(source(), ARCH), Binary(ARCH, b"theirs", "").to_bytes())
    for path in (entry(), KERNELS.folder):
        os.chown(path, NOBODY, NOBODY)
    with pytest.warns(MxgenWarning, match="belongs to another user"):
        assert compile_source(source(), ARCH).entries == ["store_1"]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("MXGEN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert compiler.cache_dir() == tmp_path / ".cache/mxgen"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compiler.cache_dir() == tmp_path / "mxgen"


@pytest.mark.parametrize(
    ("variable", "module", "function", "inside"),
    [
        ("MXGEN_CACHE_DIR", "mxgen.compiler", "cache_dir", ""),
        ("XDG_CACHE_HOME", "mxgen.compiler", "cache_dir", "/mxgen"),
        ("MXGEN_TUNING_FILE", "mxgen.plan.gemm.tuned", "user_file", ""),
        ("XDG_CONFIG_HOME", "mxgen.plan.gemm.tuned", "user_file", "/mxgen/tuning.json"),
    ],
)
def test_a_relative_path_stays_put_here_and_in_children(variable, module, function, inside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.delenv("MXGEN_CACHE_DIR")
    monkeypatch.delenv("MXGEN_TUNING_FILE")
    monkeypatch.setenv(variable, "relative")
    ask = f"from {module} import {function}; print({function}().absolute(), flush=True)"
    code = f"""if True:
        import os, subprocess, sys, mxgen
        os.chdir("/")
        subprocess.run([sys.executable, "-c", {ask!r}], check=True)
        {ask}
    """
    out = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert out.splitlines() == [f"{tmp_path}/relative{inside}"] * 2


def test_a_relative_cache_in_a_removed_folder_fails_no_call(tmp_path, monkeypatch):
    compile_source(source(), ARCH)
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    monkeypatch.setenv("MXGEN_CACHE_DIR", "relative")
    with pytest.warns(MxgenWarning, match="cannot write"):
        assert compile_source(source(), ARCH).entries == ["store_1"]


def test_no_compile_serves_a_copied_cache_and_refuses_the_rest(folder, tmp_path, monkeypatch, compiles):
    built = compile_source(source(), ARCH)
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(shutil.copytree(folder, tmp_path / "server")))
    monkeypatch.setenv("MXGEN_NO_COMPILE", "1")
    with warnings.catch_warnings(action="error"):
        assert compile_source(source(), ARCH) == built
    with pytest.raises(CompileError, match=r"MXGEN_NO_COMPILE is set.*store_2.*mxgen build"):
        compile_source(source(2), ARCH)
    assert len(compiles) == 1
    monkeypatch.setenv("MXGEN_NO_COMPILE", "0")
    assert compile_source(source(2), ARCH).entries == ["store_2"]


def test_no_nvrtc_says_what_to_install():
    out, _ = run("""
        sys.modules["cuda.bindings"] = None
        import mxgen
        try:
            compile_source(source(), ARCH)
        except mxgen.CompileError as error:
            print(error)
    """)
    assert "NVRTC could not be loaded" in out and "pip install" in out
