"""Prints, for pip, the lowest version of each package that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

# PyPI's builds of torch bring gigabytes of CUDA, so the installed one is kept.
KEPT = {"torch"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
groups = [project["dependencies"], *project["optional-dependencies"].values()]
floors = (re.match(r"([\w-]+)>=([\w.]+)", requirement) for group in groups for requirement in group)
print(*sorted({f"{floor[1]}=={floor[2]}" for floor in floors if floor and floor[1] not in KEPT}), sep="\n")
