"""Renders a kernel's template."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from mxgen import formats, resources
from mxgen.codegen import overrides
from mxgen.codegen.parsed import ParsedTemplates
from mxgen.codegen.tidy import tidy
from mxgen.compiler.nvrtc import flags_for
from mxgen.forking import delaying_forks
from mxgen.plan.program import Kernel

EDITED = "// Edited: the templates in MXGEN_TEMPLATES changed this kernel.\n"

_SYNTAX: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}

own_folder = functools.cache(overrides.checked_folder)
"""It is read once, since kernels that are already loaded would not follow a change."""

edited_kernels: set[str] = set()
"""The names of those rendered so far that the user's templates changed."""


@functools.cache
def _environment(*own: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*own, resources.TEMPLATES]),
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        optimized=False,  # folding constants would bake the filters below into the parsed templates
        bytecode_cache=ParsedTemplates(_SYNTAX),
        **_SYNTAX,
    )
    environment.filters["hex"] = lambda value, digits=8: f"0x{value:0{digits}X}u"
    environment.filters["pow2"] = lambda exponent: f"0x1p{exponent}f"
    environment.filters["c_float"] = lambda value: f"{value:#.9g}f"  # nine digits tell all fp32 values apart
    environment.globals |= {
        name: getattr(formats, name) for name in ("E4M3", "E5M2", "E2M1", "E8M0", "BF16", "FP16", "FP32", "WHOLE")
    }
    return environment


def render_template(name: str, variables: Mapping[str, object]) -> str:
    """Any template's text as it comes, with the user's templates in the place of shipped ones."""
    with delaying_forks():
        if (folder := own_folder()) is None:
            return _environment().get_template(name).render(variables)
        with overrides.blaming_templates(name):
            return _environment(folder).get_template(name).render(variables)


@functools.lru_cache(maxsize=1024)
def render(kernel: Kernel) -> str:
    """The self-contained source of one kernel. Sources of different kernels may be joined into one file."""
    target = kernel.target
    variables = {"kernel": kernel, "plan": kernel.plan, "target": target, "compile_flags": flags_for(target.arch)}
    with delaying_forks():
        source = tidy(render_template(kernel.template, variables))
        # Nearly every kernel includes a library and drops most of it, so only the results tell whether an edit counts.
        if own_folder() is None or source == tidy(_environment().get_template(kernel.template).render(variables)):
            return source
    edited_kernels.add(kernel.name)
    return EDITED + source
