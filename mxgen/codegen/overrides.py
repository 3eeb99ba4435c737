"""The user's own templates, each of which takes the place of the shipped one with the same path."""

from __future__ import annotations

import contextlib
import difflib
import traceback
from collections.abc import Iterator
from pathlib import Path

import jinja2

from mxgen import places, resources
from mxgen.errors import CompileError

SUFFIX = ".j2"


def _templates_in(folder: Path) -> dict[str, Path]:
    """By name. Hidden files are editors' and file systems' own."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob(f"*{SUFFIX}")) if path.is_file()}
    return {name: path for name, path in paths.items() if "/." not in f"/{name}"}


def checked_folder() -> Path | None:
    """The folder of MXGEN_TEMPLATES. One with a template that could have no effect is refused, as a likely slip."""
    if (folder := places.own_templates()) is None:
        return None
    own, shipped = _templates_in(folder), _templates_in(resources.TEMPLATES)
    if not own:
        raise CompileError(f"MXGEN_TEMPLATES: got {folder}, expected a folder with templates, such as base.cu.j2")
    texts = {name: path.read_text(encoding="utf-8", errors="replace") for name, path in own.items()}
    for name in sorted(own.keys() - shipped.keys()):
        if not any(name in text for other, text in texts.items() if other != name):
            namesakes = [each for each in shipped if each.endswith(f"/{Path(name).name}")]
            close = difflib.get_close_matches(name, namesakes or shipped, n=1, cutoff=0 if namesakes else 0.6)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise CompileError(
                f"MXGEN_TEMPLATES: got {own[name]}{hint}, expected the path of a template in {resources.TEMPLATES}, "
                "or one that another of yours names"
            )
    return folder


@contextlib.contextmanager
def blaming_templates(name: str) -> Iterator[None]:
    """Gives whatever goes wrong in rendering `name` the file and line of the innermost template."""
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise CompileError(f"{error.filename}:{error.lineno}: {error.message}") from None
    except Exception as error:  # a template can raise whatever Python can
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.endswith(SUFFIX)]
        where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else name
        raise CompileError(f"{where}: {type(error).__name__}: {error} (with MXGEN_TEMPLATES set)") from error
