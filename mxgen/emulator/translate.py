"""CUDA source to host C++: each asm statement becomes a call that runs its instructions' models.

The statements travel with the kernel as a listing, which native/instructions.cpp reads. An instruction is one line:
`guard opcode operand...`. An operand's elements are joined by commas, and each is `kind:index:constant`.
"""

from __future__ import annotations

import re

from mxgen.errors import EmulationError

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_ASM = re.compile(r"\basm\s*(?:volatile\s*)?\(")
_TOKEN = re.compile(rf"{_STRING}|[(),:]")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OUTPUT_KINDS = {"h": "h", "r": "w", "f": "w", "l": "d"}
_INPUT_CASTS = {
    "h": "(unsigned short)({})",
    "r": "(unsigned)({})",
    "f": "__builtin_bit_cast(unsigned, (float)({}))",
    "l": "(emu_word)({})",
    "n": "(emu_word)({})",
}
_MAX_LOCALS = 32


def translate(source: str) -> str:
    """Host C++ for `source`, with the same line numbers. It needs native/cuda.h included first."""
    source = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), source)
    source = re.sub(r"extern __shared__[^;]*?(\w+) (\w+)\[\];", r'extern \1* \2 __asm__("emu_shared");', source)
    source = re.sub(r"__grid_constant__ (\w+)", r"\1&", source)
    pieces: list[str] = []
    listing: list[str] = []
    position = 0
    while match := _ASM.search(source, position):
        sections, end = _sections(source, match.end())
        text = "".join(literal[1:-1] for literal in re.findall(_STRING, sections[0][0]))
        outputs, inputs = ([_constraint(item) for item in section if item.strip()] for section in sections[1:3])
        kinds = [_OUTPUT_KINDS[letter] for letter, _ in outputs] + ["v"] * len(inputs)
        lines = _statement(re.sub(r"\\[nt]", " ", text), kinds)
        call = "(void)0"
        if lines:
            values = [f"(emu_word)&({value})" for _, value in outputs]
            values += [_INPUT_CASTS[letter].format(value) for letter, value in inputs]
            operands = " ".join(", ".join(values or ["0"]).split())
            call = f"({{ emu_word emu_operands[] = {{{operands}}}; emu_execute({len(listing)}, emu_operands); }})"
            listing.append("".join(f"{line}\\n" for line in [*lines, ""]))
        pieces += [source[position : match.start()], call, "\n" * source.count("\n", match.start(), end)]
        position = end
    return "".join([*pieces, source[position:], f'extern "C" const char emu_listing[] = "{"".join(listing)}";\n'])


def _sections(source: str, start: int) -> tuple[list[list[str]], int]:
    """An asm statement's colon-separated sections, each a list of items, and the place where it ends."""
    sections: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0 or (depth == 0 and token[0] in (",", ":")):
            sections[-1].append(source[start : token.start()])
            start = token.end()
            if depth < 0:
                return [*sections, [], []], start
            if token[0] == ":":
                sections.append([])
    raise EmulationError("an asm statement has no closing parenthesis")


def _constraint(item: str) -> tuple[str, str]:
    match = re.fullmatch(r'\s*"[=+]?&?([hrfln])"\s*\((.*)\)\s*', item, re.DOTALL)
    if not match:
        raise EmulationError(f"asm operand: got {item.strip()}, expected a constraint among h, r, f, l and n")
    return match[1], match[2]


def _statement(text: str, kinds: list[str]) -> list[str]:
    """The listing of one asm statement. `kinds` says how each numbered operand is passed."""
    names = {f"%{index}": f"{kind}:{index}" for index, kind in enumerate(kinds)} | {"_": "c:0"}
    instructions: list[tuple[str, ...]] = []
    registers = 0
    for part in text.split(";"):
        part = part.lstrip("{} ").strip()
        while label := re.match(r"([\w$%=]+):(?!:)[{} ]*", part):
            names[label[1]] = f"j:{len(instructions)}"
            part = part[label.end() :]
        if declaration := re.fullmatch(r"\.reg\s*\.\w+\s+(.*)", part):
            for stem, count in re.findall(r"([\w%]+)(?:<(\d+)>)?", declaration[1]):
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    names[name] = f"r:{registers}"
                    registers += 1
        elif instruction := _INSTRUCTION.fullmatch(part):
            instructions.append(instruction.groups())
        elif part:
            raise EmulationError(f"PTX statement: got {part}, expected an instruction or a declaration of registers")
    if registers > _MAX_LOCALS:
        raise EmulationError(f"asm statement: got {registers} registers, expected at most {_MAX_LOCALS}: {text}")

    lines = []
    for negated, guard, opcode, rest in instructions:
        operands = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*", rest)
        elements = [re.split(r"[,|]", re.sub(r"[\[\]{}\s]", "", operand)) for operand in operands]
        encoded = [",".join(_element(element, names) for element in operand) for operand in elements]
        condition = f"{'unless' if negated else 'if'} {_element(guard or '1', names)}"
        lines.append(" ".join([condition, opcode, *encoded]))
    return lines


def _element(text: str, names: dict[str, str]) -> str:
    base, _, offset = text.partition("+")
    if base in names:
        return f"{names[base]}:{int(offset or '0', 0)}"
    if base.startswith("%%"):
        return f"s:{base[2:]}:0"
    try:
        return f"c:0:{int(text[2:], 16) if text[:2] in ('0f', '0F') else int(text.rstrip('uU'), 0)}"
    except ValueError:
        raise EmulationError(f"PTX operand: got {text}, expected a register or a constant") from None
