"""Programs written against release 0.1.0 keep working: its names, signatures, commands and operators are there."""

import pkgutil

import pytest
import torch

import mxgen
from tests.released import interface, usage
from tests.released.recorded import FILES, read_json

INTERFACE = read_json("interface.json")
SCHEMAS = (FILES / "schemas.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("path", INTERFACE)
def test_a_public_name_takes_the_same_calls(path):
    if path.startswith("mxgen.thunder"):
        pytest.importorskip("mxgen.thunder", exc_type=ImportError)
    value, released = pkgutil.resolve_name(path), INTERFACE[path]
    assert all(issubclass(value, pkgutil.resolve_name(base)) for base in released.get("bases", ()))
    if "parameters" in released:
        assert interface.incompatibilities(released["parameters"], interface.parameters(value)) == []


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_additions_count_as_compatible(function, compatible):
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert (not interface.incompatibilities(old, interface.parameters(function))) == compatible


def test_commands_keep_their_options():
    now = interface.command_options()
    for command, options in read_json("commands.json").items():
        assert set(options) <= set(now[command]), command


@pytest.fixture(scope="module")
def operators():
    """Each is registered when its function is first looked up."""
    for name in mxgen.__all__:
        getattr(mxgen, name)
    return torch.ops.mxgen


each_schema = pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])


@each_schema
def test_an_operator_keeps_a_compatible_schema(schema, operators):
    released = torch._C.parse_schema(schema)
    now = getattr(operators, released.name.removeprefix("mxgen::")).default._schema
    assert now.is_backward_compatible_with(released), f"{now} does not take the calls of {released}"


@each_schema
def test_an_operator_reads_its_arguments_as_it_did(schema, operators):
    """An exported graph holds such calls."""
    name = torch._C.parse_schema(schema).name.removeprefix("mxgen::")
    calls = [call for call in torch.load(FILES / "operator_calls.pt", weights_only=True) if call[0] == name]
    assert calls
    for _, args, kwargs, expected in calls:
        got = getattr(operators, name).default(*args, **kwargs)
        assert described(got) == described(expected)


def described(result):
    if isinstance(result, torch.Tensor):
        return result.dtype, result.shape, result.contiguous().flatten().view(torch.uint8).tolist()
    return [described(each) for each in result]


def test_every_function_takes_the_calls_that_it_took():
    usage.call_every_function()
