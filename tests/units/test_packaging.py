import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]


def normalized(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_packages(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_package_that_the_source_imports_is_declared():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    ours = [ROOT / path for path in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    extras = [project["optional-dependencies"][name] for name in ("semantic", "fastmcp", "postgres")]
    declared = {
        normalized(requirement) for group in (project["dependencies"], *extras) for requirement in group
    }
    imported = {name for folder in ours for name in imported_packages(folder)}
    foreign = imported - sys.stdlib_module_names - {folder.name for folder in ours}
    providers = packages_distributions()
    undeclared = {
        name for name in foreign if declared.isdisjoint(map(normalized, [name, *providers.get(name, ())]))
    }
    assert "fastapi" in foreign and undeclared == set()
