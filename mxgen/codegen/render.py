"""Renders a kernel's template."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from mxgen import formats, resources
from mxgen.codegen.parsed import ParsedTemplates
from mxgen.codegen.tidy import tidy
from mxgen.compiler.nvrtc import flags_for
from mxgen.forking import delaying_forks
from mxgen.plan.program import Kernel

_SYNTAX: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.TEMPLATES),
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


@functools.lru_cache(maxsize=1024)
def render(kernel: Kernel) -> str:
    """The self-contained source of one kernel. Sources of different kernels may be joined into one file."""
    with delaying_forks():
        template = _environment().get_template(kernel.template)
        flags = flags_for(kernel.target.arch)
        return tidy(template.render(kernel=kernel, plan=kernel.plan, target=kernel.target, compile_flags=flags))
