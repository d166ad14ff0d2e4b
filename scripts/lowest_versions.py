"""Print each core dependency, pinned to the lowest version that pyproject.toml allows, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if not (bound := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
        raise SystemExit(f"{requirement} must start with a lower bound")
    print(f"{bound[1]}=={bound[2]}")
