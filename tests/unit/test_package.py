"""The package: what imports what, and installs that work outside the checkout."""

import ast
import graphlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mxgen

ROOT = Path(__file__).parents[2]

# Each part imports only from itself and from the rows above it. A module that is listed is a part of its own.
LAYERS = [
    {"errors", "forking", "places", "progress", "resources", "switches"},
    {"epilogue", "formats"},
    {"operand", "targets"},
    {"reference", "spec", "compiler"},
    {"plan"},
    {"codegen"},
    {"runtime"},
    {"emulator", "export", "support", "verify"},
    {"ops"},
    {"op", "checkpoint", "thunder", "verify.emulating"},
    {"nn", "verify.spec_check"},
    {"integrations"},
    {"bench"},
    {"soak"},
    {"tune"},
    {"cli"},
    {"__main__"},
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_in(package):
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(package.rglob("*.py"))
    }


def enclosing(name):
    """`name` and the packages around it, outermost first."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def part_of(name):
    """The innermost part that holds `name`, or None if it is not in one."""
    listed = [each for each in enclosing(name.removeprefix("mxgen.")) if each in RANKS]
    return listed[-1] if listed and name.startswith("mxgen.") else None


def test_layers_import_only_downwards():
    wrong = []
    for module, path in modules_in(ROOT / "mxgen").items():
        if module == "mxgen":
            continue
        part = part_of(module)
        assert part, f"{module} is in no layer"
        for name in imports(path):
            package, other = name.partition(".")[0], part_of(name)
            upwards = other not in (None, part) and RANKS[other] >= RANKS[part]
            if upwards or package == "tests" or (package == "torch" and RANKS[part] < RANKS["ops"]):
                wrong.append(f"{module} imports {name}")
    assert wrong == []


def find_circle(package):
    """Modules of which each imports the next, or None. Imports in functions and for type checkers count too."""
    modules = modules_in(package)
    graph = {module: set() for module in modules}
    for module, path in modules.items():
        for name in imports(path):
            if run := [each for each in enclosing(name) if each in modules]:
                # An import also runs the `__init__` of each package that it enters from outside.
                *packages, imported = run
                graph[module] |= {imported, *(set(packages) - set(enclosing(module)))} - {module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_import_each_other_in_a_circle():
    assert find_circle(ROOT / "mxgen") is None


@pytest.mark.parametrize(
    ("sources", "circle"),
    [
        ({"a": "import top.b", "b": "from top import c", "c": "from top.a import name"}, {"top.a", "top.b", "top.c"}),
        ({"a": "import top.b", "b": "def late():\n    import top.a"}, {"top.a", "top.b"}),
        ({"a": "import top.b", "b": "if TYPE_CHECKING:\n    import top.a"}, {"top.a", "top.b"}),
        ({"sub/__init__": "from top.sub import a", "sub/a": "from top.sub import Class"}, {"top.sub", "top.sub.a"}),
        ({"a": "import top.sub.leaf", "sub/__init__": "import top.a", "sub/leaf": ""}, {"top.a", "top.sub"}),
        ({"sub/__init__": "from top.sub import a", "sub/a": "from top.sub import b", "sub/b": ""}, set()),
    ],
    ids=["of three", "in a function", "for type checkers", "with its own package", "through a package", "none"],
)
def test_a_made_up_circle_is_found(tmp_path, sources, circle):
    (tmp_path / "top/sub").mkdir(parents=True)
    for name, source in ({"__init__": ""} | sources).items():
        (tmp_path / f"top/{name}.py").write_text(source)
    assert set(find_circle(tmp_path / "top") or ()) == circle


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_importing_is_light_and_source_needs_no_torch():
    code = """if True:
        import sys, mxgen
        assert not {"torch", "numpy", "cuda.bindings", "jinja2"} & sys.modules.keys()
        assert mxgen.reference.quantize and "__global__" in mxgen.load("quantize_mxfp4").source("sm_90")
        import mxgen.cli
        print("torch" in sys.modules)
    """
    assert python("-c", code, cwd=ROOT) == "False\n"


def test_every_export_resolves_and_is_typed():
    typed = {name.rpartition(".")[2] for name in imports(ROOT / "mxgen/__init__.py")}
    assert all(getattr(mxgen, name) for name in mxgen.__all__) and set(mxgen.__all__) <= typed & set(dir(mxgen))
    with pytest.raises(AttributeError, match="no attribute 'gem'"):
        _ = mxgen.gem


def test_the_first_use_may_be_inside_a_full_graph_compile():
    code = """if True:
        import torch, mxgen
        layer = lambda x, w: mxgen.gemm(mxgen.quantize(x, "mxfp8"), mxgen.quantize(w, "mxfp4"))
        x, w = torch.randn(2, 4, 64)
        print(torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x, w), layer(x, w)))
    """
    assert python("-c", code, cwd=ROOT) == "True\n"


def git_url(folder):
    """A repository of the files that a clone would have."""
    for name in ("mxgen", "templates", "specs"):
        shutil.copytree(ROOT / name, folder / name)
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":  # a file in a linked work tree
            shutil.copy(path, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+{folder.as_uri()}"


def wheel(folder):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_install_works_outside_the_checkout(origin, tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, origin(tmp_path / "origin"), cwd=tmp_path)
    shutil.rmtree(tmp_path / "origin")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "MXGEN_CACHE_DIR": str(tmp_path / "c")}}

    code = "from mxgen import resources as r; from mxgen.plan.gemm import tuned; print(r.TEMPLATES, tuned.SHIPPED_FILE)"
    assert all(
        Path(path).is_relative_to(site) and Path(path).exists() for path in python("-c", code, **options).split()
    )
    python(site / "bin/mxgen", "build", "dequantize_mxfp4", "--target", "sm_90", **options)
    written = (tmp_path / "generated/dequantize_mxfp4.sm_90.cu").read_text()
    main = mxgen.load("dequantize_mxfp4").source("sm_90", "dequantize_mxfp4_to_bf16")
    assert written.endswith(main) and any((tmp_path / "c/kernels").iterdir())
    if origin is wheel:  # pip builds the same wheel from the other
        assert "1 of 1 spec matched" in python(site / "bin/mxgen", "check", "dequantize_mxfp4", "--emulate", **options)
