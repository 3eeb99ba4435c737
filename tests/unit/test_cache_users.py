"""A cache that one user builds and another serves."""

import contextlib
import os
import re
import stat
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest

import mxgen
from mxgen import CompileError, MxgenWarning
from mxgen.cli import doctor, main
from mxgen.codegen.render import _environment, render
from mxgen.compiler import Store, compile_source

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

SERVER, STRANGER = 65534, 65533
SPEC, SHAPE = "dequantize_mxfp4", "64x64"


@contextlib.contextmanager
def acting_as(user):
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    return stop.value.code


@pytest.fixture
def top(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        os.chmod(name, 0o755)
        monkeypatch.setenv("MXGEN_CACHE_DIR", f"{name}/opt/my cache")
        yield Path(name, "opt/my cache")


@pytest.fixture
def serve(top, tmp_path, monkeypatch):
    """Builds as root, with a strict umask. The result loads the kernel as the server."""
    render.cache_clear()
    _environment.cache_clear()
    before = os.umask(0o077)
    try:
        assert status_of("build", SPEC, "--target", "sm_90", "--shape", SHAPE, "--out", str(tmp_path)) == 0
    finally:
        os.umask(before)
    source = mxgen.load(SPEC).source("sm_90", shape=SHAPE)
    monkeypatch.setenv("MXGEN_NO_COMPILE", "1")

    def serve():
        with acting_as(SERVER):
            return compile_source(source, "sm_90a").entries

    return serve


def diagnosis():
    with acting_as(SERVER):
        return "\n".join(f"{verdict} {text}" for verdict, _, text in doctor._cache())


def test_what_root_built_serves_any_user(serve):
    with warnings.catch_warnings(action="error"):
        assert serve() == mxgen.load(SPEC).kernels("sm_90", shape=SHAPE)
    with acting_as(SERVER):
        templates = [Store.read(path) for path, _ in Store("templates").entries()]
    assert templates and all(templates)
    assert re.fullmatch(r"note .* 1 kernel that this user can use\nnote cannot be written .*", diagnosis())


REFUSED = {
    "private to root": ("chmod -R go= .", "my cache is closed to user 65534"),
    "closed stores": ("chmod go= *", "kernels is closed to user 65534"),
    "stores that can only be listed": ("chmod go=r *", "kernels is closed to user 65534"),
    "closed entries": ("chmod go= */*", r"kernels/\w+ is closed to user 65534"),
    "private to a stranger": (f"chown -R {STRANGER} . && chmod -R go= .", "my cache is closed"),
    "a stranger's": (f"chown -R {STRANGER} .", "belongs to user 65533, not to user 65534 or root"),
    "open to all": ("chmod -R 777 .", "can be written by anyone"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_its_cause_and_a_command_that_cures_it(top, serve, case, capsys):
    damage, cause = REFUSED[case]
    (top / "notes").touch(0o600)
    subprocess.run(damage, shell=True, cwd=top, check=True)
    notes = (top / "notes").stat()
    with pytest.raises(CompileError, match=cause) as refusal:
        serve()
    command = str(refusal.value).partition("run as root: ")[2]
    assert re.match(f"PROBLEM .* 0 kernels .*{cause}.*{re.escape(command)}", diagnosis())
    with acting_as(SERVER):
        assert status_of("cache") == 0 and command in capsys.readouterr().err

    subprocess.run(command, shell=True, check=True)
    assert serve() and re.match("(ok|note) .* 1 kernel that", diagnosis())
    assert (top / "notes").stat() == notes


def test_a_cache_in_a_closed_folder_must_move(top, serve):
    top.parent.chmod(0o700)
    with pytest.raises(CompileError, match=r"opt is closed to user 65534\. Move the cache"):
        serve()
    assert diagnosis().startswith("PROBLEM")


def test_a_server_that_may_compile_is_told_why_it_has_to(top, serve, monkeypatch):
    top.chmod(0o700)
    monkeypatch.delenv("MXGEN_NO_COMPILE")
    with pytest.warns(MxgenWarning, match="Nor can it use what is there: .* is closed to user 65534.*chmod"):
        assert serve()


def test_clearing_a_closed_cache_fails(top, serve, capsys):
    top.chmod(0o700)
    with acting_as(SERVER):
        assert status_of("cache", "clear") == 1 and "Permission denied" in capsys.readouterr().err


def test_what_another_user_writes_is_private(top):
    top.parents[1].chmod(0o777)
    store = Store("kernels")
    with acting_as(SERVER):
        store.put("key", b"mine")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (top, store.folder, store.path("key"))]
    assert modes == [0o700, 0o700, 0o600] and store.get("key") is None
