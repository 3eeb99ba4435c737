"""Specs as people type them give the same spec as a clean one, or a message that names the cause."""

import codecs

import pytest

from mxgen import ArgumentTypeError, SpecError, resources
from mxgen.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, PRESETS, Format
from mxgen.spec import OperandSpec, Spec, find_specs, get_target, load_spec
from mxgen.spec.document import MAX_BYTES
from mxgen.spec.finding import MAX_BROKEN
from mxgen.targets import TARGETS
from tests.support.timing import taking_under

CLEAN = """\
name: sample
op: gemm
dtype: e4m3
scale_format: e8m0
group_size: 32
scale_layout: swizzled
out_dtype: bf16
tile: [128, 256, 128]
target: sm_90
"""
MXFP8 = OperandSpec(PRESETS["mxfp8"], "swizzled")
EXPECTED = Spec(
    "sample", "gemm", MXFP8, MXFP8, (TARGETS["sm_90"],), BF16, tuple((name, (128, 256, 128)) for name in TARGETS)
)


@pytest.fixture
def read(tmp_path):
    def read(text, file="sample.yaml", **options):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(tmp_path / file, **options)

    return read


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cp1252 comment": f"# café – 128×128\n{CLEAN}".encode("cp1252"),
    "upper case": CLEAN.upper().replace("SAMPLE", "sample"),
    "stray spaces": CLEAN.replace(": ", "  :   ").replace("\n", "  \n\n"),
    "tabs": CLEAN.replace(": ", ":\t"),
    "no-break and zero-width spaces": CLEAN.replace(": ", ":\u00a0").replace("\n", "\u200b\n"),
    "indented": "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    "hyphens in keys": CLEAN.replace("scale_", "scale-").replace("group_size", "groupSize"),
    "document markers": f"%YAML 1.2\n---\n{CLEAN}...\n---\n# nothing more\n",
    "no name": CLEAN.replace("name: sample\n", ""),
    "version": f"version: 1\n{CLEAN}",
    "a preset": "format: MXFP8\n" + CLEAN.split("32\n")[1],
    "a preset that agrees": f"format: mxfp8\n{CLEAN}",
    "an alias": "a: &x {format: mxfp8}\nb: *x\n" + CLEAN.split("32\n")[1],
    "a merge": "a: &x {format: mxfp8}\nb: {<<: *x, scale_layout: swizzled}\n" + CLEAN.split("32\n")[1],
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_saved(read, form):
    assert read(SAVED_AS[form]) == EXPECTED


SPELLINGS = {
    "e4m3": ["torch.float8_e4m3fn", "float8_e4m3fn", "E4M3", "fp8_e4m3", "' e4m3 '", "“e4m3”"],
    "e8m0": ["ue8m0", "torch.float8_e8m0fnu", "UE8M0"],
    "32": ["'32'", '"32"', "32.0", "[1, 32]", "1x32", "032"],
    "bf16": ["torch.bfloat16", "bfloat16", "BF16"],
    "[128, 256, 128]": ["128x256x128", "128 X 256 X 128", "128×256×128", "128, 256, 128", "['128', '256', '128']"],
    "sm_90": ["sm90", "sm_90a", "90", "9.0", "'9.0'", "SM 90", "9.0a", "compute_90", "[90, sm_90]", "90, 9.0"],
}


@pytest.mark.parametrize(("clean", "typed"), [(clean, typed) for clean in SPELLINGS for typed in SPELLINGS[clean]])
def test_values_as_typed(read, clean, typed):
    assert read(CLEAN.replace(clean, typed)) == EXPECTED


def test_targets():
    assert [get_target(text).name for text in (12.0, "10.3", "sm_100f", (8, 9), 121)] == [
        f"sm_{n}" for n in (120, 103, 100, 89, 121)
    ]
    assert load_spec({"format": "mxfp8", "target": "all"}).targets == tuple(TARGETS.values())


def test_operands_that_differ():
    spec = load_spec({"format": "mxfp8", "scale_layout": "swizzled", "a": {"dtype": "half"}, "b": {"dtype": "e5m2"}})
    assert (spec.a, spec.b) == (OperandSpec(Format(FP16)), OperandSpec(PRESETS["mxfp8_e5m2"], "swizzled"))
    assert spec.out == FP16
    spec = load_spec(
        {"dtype": E5M2, "scale_format": "float32", "a": {"group_size": 128}, "b": {"group_size": (128, 128)}}
    )
    assert (spec.a.format, spec.b.format) == (Format(E5M2, FP32, 1, 128), Format(E5M2, FP32, 128, 128))


def test_a_tile_for_each_target():
    spec = load_spec({"format": "mxfp4", "tile": {9.0: "64x128x128", "sm80": "auto"}})
    assert [spec.tile_for(TARGETS[name]) for name in ("sm_90", "sm_80", "sm_89")] == [(64, 128, 128), None, None]


def test_the_keys_of_each_op():
    spec = load_spec({"op": "Grouped-GEMM", "format": "nvfp4", "grouping": "K", "batch_invariant": "yes"})
    assert (spec.op, spec.grouping, spec.batch_invariant, spec.a.format.scale) == ("grouped_gemm", "k", True, E4M3)
    spec = load_spec({"op": "quantize", "format": "e2m1_e8m0_16", "scale_rounding": "RCEIL", "prologue": "RMSNorm"})
    assert (spec.a.format, spec.scale_rounding, spec.prologue) == (Format(E2M1, E8M0, 1, 16), "rceil", "rmsnorm")
    assert spec.inputs == (BF16, FP16, FP32)
    assert load_spec({"op": "quantize", "format": "mxfp8", "in_dtype": "float16"}).inputs == (FP16,)
    assert load_spec({"op": "dequantize", "format": "mxfp8", "out_dtype": "fp32"}).out == FP32


WRONG = [
    ("group_size", "grup_size", r":5: unknown key 'grup_size' \(did you mean 'group_size'\?\)"),
    ("op: gemm", "op: gemm\nDtype: e5m2", r":4: dtype: repeated key, first given at .*:3"),
    ("e4m3", "e4m4", r":3: dtype: got 'e4m4' \(did you mean 'e4m3'\?\), expected one of e4m3, e5m2"),
    ("e4m3", "torch.float8_e4m3fnuz", r":3: dtype: got 'torch.float8_e4m3fnuz', expected one of"),
    ("e4m3", "", r":3: dtype: got nothing"),
    ("e4m3", "[e4m3]", r":3: dtype: got \['e4m3'\]"),
    ("e4m3", "bf16", r":4: scale_format: .*bf16 has no scales"),
    ("dtype: e4m3\n", "", r":1: no format, expected format \(fp8_tensor"),
    ("scale_format: e8m0\n", "", r":3: dtype: e4m3 needs the key scale_format"),
    ("32", "33", r":5: group_size: got 33.*16, 32, 64, 128, 256, \[128, 128\], row, tensor"),
    ("32", "-32", r":5: group_size: got '-32'"),
    ("32", "3 2", r":5: group_size: got '3 2'"),
    ("32", "32.5", r":5: group_size: got '32.5'"),
    ("e8m0", "fp32", r":6: scale_layout: got 'swizzled', expected plain"),
    ("op: gemm", "format: mxfp4", r":3: dtype: got 'e4m3', expected what format 'mxfp4' has"),
    ("op: gemm", "op: quantize", r":7: out_dtype: this key is for op gemm or grouped_gemm or dequantize"),
    ("op: gemm", "a: {formt: mxfp4}", r":2: a: unknown key 'formt' \(did you mean 'format'"),
    ("op: gemm", "b: {format: mxfp5}", r":2: b.format: got 'mxfp5' \(did you mean"),
    ("op: gemm", "version: 2", r":2: version: got 2, expected 1; .* newer mxgen"),
    ("op: gemm", "batch_invariant: maybe", r":2: batch_invariant: got 'maybe', expected true or false"),
    ("[128, 256, 128]", "128x256", r":8: tile: got '128x256', expected auto, or M, N and K"),
    ("[128, 256, 128]", "[128, 0, 128]", r":8: tile: got \[128, 0, 128\]"),
    ("[128, 256, 128]", "{90: auto, sm_90: auto}", r":8: tile.sm_90: repeated key"),
    ("[128, 256, 128]", "[128, 256, 128", r":9: not valid YAML.* from line 8"),
    ("sm_90", "sm_75", r":9: target: got 'sm_75', expected one of sm_80, sm_86"),
    ("sm_90", "[]", r":9: target: got \[\]"),
    ("op: gemm", "a:\n\tdtype: e4m3\n  group_size: 32", r":4: not valid YAML.*spaces, not tabs"),
    ("name", "```yaml\nname", r":1: not valid YAML at '```yaml'"),
    ("op: gemm", "op:gemm", r":2: got 'op:gemm', expected 'key: value'"),
    ("op: gemm", "op: \0", r":2: got the control character"),
    ("e4m3", "*missing", r":3: the alias \*missing"),
    (CLEAN, "# nothing\n", r": the file is empty"),
    (CLEAN, "- format: mxfp8", r":1: got \[a mapping\], expected lines of 'key: value'"),
    (CLEAN, "op: quantize\nformat: nvfp4\nscale_rounding: ceil", r":3: scale_rounding: .*only e8m0"),
    (CLEAN, "op: quantize\ndtype: bf16", r":2: dtype: got 'bf16', expected a format with scales"),
]


@pytest.mark.parametrize(("old", "new", "message"), WRONG, ids=range(len(WRONG)))
def test_a_wrong_spec_names_file_line_key_and_what_would_work(read, old, new, message):
    with pytest.raises(SpecError, match=rf"sample\.yaml{message}"):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize("name", ["../up", "/tmp/x", "a\\\\b", ".hidden", "a\\nb", "{{ 7 * 7 }}", "a */ b", "x" * 101])
def test_a_name_cannot_leave_its_folder_or_its_comment(read, name):
    with pytest.raises(SpecError, match=":1: name: got"):
        read(CLEAN.replace("sample", f'"{name}"'))


def test_an_odd_file_name_gives_a_plain_name(read):
    assert read("format: mxfp8", "my spec\n{{é}}.YML").name == "my_spec______"


def test_tags_build_nothing(read, tmp_path):
    with pytest.raises(SpecError, match="only data"):
        read(f"format: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


PAST_LIMITS = {
    "too large": CLEAN + "#" * MAX_BYTES,
    "nested too deeply|nesting depth": "a: " + "[" * 100_000,
    "nested too deeply.*8": "a: " + "[" * 9 + "]" * 9,
    "nested too deeply, expected": "a: &a0 [x]\n" + "".join(f"k{i}: &a{i + 1} [*a{i}]\n" for i in range(2000)),
    "too many values": "a: &a0 x\n" + "".join(f"k{i}: &a{i + 1} [{f'*a{i}, ' * 50}]\n" for i in range(6)),
    "too many values with": "a: [" + "1," * 60_000 + "]",
    "no finished anchor": "a: &a [*a]",
    r"group_size: got '9{60}\.\.\.'": "group_size: " + "9" * 100_000,
    r"unknown key 'k{60}\.\.\.'": "? " + "k" * 100_000 + "\n: 1",
}


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_specs_past_the_limits_are_refused_within_a_second(read, message):
    with taking_under(1), pytest.raises(SpecError, match=message):
        read(PAST_LIMITS[message])


PADDING = "_" * 60_000
CAST = "name: sample\nop: quantize\nformat: mxfp8\n"


def repeated(document, times=3900):
    return f"&d {document}\n" + "--- *d\n" * times


# Each with the short spec that it equals, or with its error.
COSTLY = {
    "aliases of a long target": (f"{CAST}target: [&a sm{PADDING}90, {'*a,' * 15_000}]", f"{CAST}target: 90"),
    "aliases of a long type": (f"{CAST}in_dtype: [&a bf{PADDING}16, {'*a,' * 15_000}]", f"{CAST}in_dtype: bf16"),
    "merges of a long key": (f"<<: [&m {{? format{PADDING} : mxfp8}}, {'*m,' * 6000}]", "format: mxfp8"),
    "a run of carriage returns": (CLEAN + "\r" * 130_000, CLEAN),
    "a run of accents": (f"{CLEAN}# a" + "\u0301" * 32_000 + "\u0316" * 32_000, CLEAN),
    "aliases of a long size": (f"format: mxfp8\ntile: [&a 1.{'0' * 60_000}, {'*a,' * 15_000}]", SpecError("tile: got")),
    "documents with many targets": (repeated(f"{{format: mxfp8, target: {'90 ' * 20_000}}}"), SpecError("is also")),
    "documents with a wrong target": (repeated(f"{{format: mxfp8, target: {'90 ' * 20_000}x}}"), SpecError("got 'x'")),
    "documents with a long tile": (repeated(f"{{format: mxfp8, tile: {'1x' * 30_000}1}}"), SpecError("tile: got")),
    "documents with a long name": (repeated(f"{{format: mxfp8, name: {'n' * 90_000}}}"), SpecError("name: got")),
    "documents with a near miss": (repeated("{scale_format_round: 1}", 6600), SpecError("did you mean")),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("case", COSTLY)
def test_no_small_file_takes_long(read, case):
    text, outcome = COSTLY[case]
    with taking_under(1):
        if isinstance(outcome, SpecError):
            with pytest.raises(SpecError, match=str(outcome)):
                read(text)
        else:
            assert read(text) == read(outcome)


def test_reading_stops_after_many_broken_specs(tmp_path):
    (tmp_path / "many.yaml").write_text("format: mxfp8\n" + "--- x\n" * 2 * MAX_BROKEN)
    specs, errors = find_specs([str(tmp_path)])
    assert len(specs) == 1 and len(errors) == MAX_BROKEN + 1
    assert f"many.yaml:{MAX_BROKEN + 2}: not read from here on" in str(errors[-1])


@pytest.mark.timeout(20)
def test_no_small_dict_takes_long():
    with taking_under(1):
        assert load_spec({"format": "mxfp8", "target": [f" sm{PADDING}90"] * 15_000}).targets == (TARGETS["sm_90"],)
        for huge in ([10**4000] * 15_000, 1 << 10**7):
            with pytest.raises(SpecError, match=r"got an integer of \d+ bits"):
                load_spec({"format": "mxfp8", "tile": huge})


def test_wrong_python_values():
    loop = {}
    loop["a"] = loop
    with pytest.raises(SpecError, match="nested too deeply"):
        load_spec(loop)
    with pytest.raises(ArgumentTypeError, match="spec: got int"):
        load_spec(3)
    with pytest.raises(SpecError, match="did you mean 'mx_fp8_bf16'"):
        load_spec("mx_fp8_bf61")


def test_several_documents(read, tmp_path):
    text = f"{CLEAN}---\nname: broken\nformat: nope\n---\nname: last\nformat: mxfp4\n"
    assert read(text, name="sample") == EXPECTED
    specs, errors = find_specs([str(tmp_path)])
    assert [spec.name for spec in specs] == ["sample", "last"]
    assert len(errors) == 1 and "sample.yaml:12: format" in str(errors[0])
    with pytest.raises(SpecError, match="name: got None, expected one of the specs there: sample, broken, last"):
        read(text.replace("nope", "nvfp4"))


def test_folders_patterns_and_repeats(tmp_path):
    for file in ("one.yaml", "two.YML", "notes.txt"):
        (tmp_path / file).write_text("format: mxfp8")
    (tmp_path / "._one.yaml").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")  # what macOS leaves on other file systems

    def names(*arguments):
        specs, errors = find_specs(f"{tmp_path}/{argument}" for argument in arguments)
        return [spec.name for spec in specs], [str(error).replace(f"{tmp_path}/", "") for error in errors]

    assert names("") == names("one.yaml", "./one.yaml", "") == (["one", "two"], [])
    assert names("**/*.yaml") == (["one"], [])
    assert names("*.yaml", "*.toml") == (["one"], ["*.toml: no file matches"])
    (tmp_path / "three.yml").write_text("name: ONE\nformat: mxfp4")
    assert names("") == (["two"], ["three.yml:1: name: 'ONE' is also the spec at one.yaml:1; give each its own name"])


def test_shipped_specs_cover_every_named_format():
    specs, errors = find_specs([str(resources.SPECS)])
    assert errors == [] and all(load_spec(spec.name) == spec for spec in specs)
    for op in ("gemm", "quantize"):
        assert {side.format for spec in specs if spec.op == op for side in (spec.a, spec.b)} >= set(PRESETS.values())
