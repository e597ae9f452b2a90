"""A package imports only from those below it, and each concept has one home."""

import ast
import re

import pytest
from helpers import ROOT

SOURCE = ROOT / "src" / "stepfold"
LAYERS = [
    "errors reports",
    "base",
    "graph weights",
    "capture passes",
    "backends",
    "engines",
    "runtime",
    "lossy policies",
    "files",
    "api",
    "cli adapters dynamo",
    "__init__ __main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
FILES = sorted(SOURCE.rglob("*.py"))


def package_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{item.name}".split(".") for item in node.names)
        elif isinstance(node, ast.Import):
            yield from (item.name.split(".") for item in node.names)


@pytest.mark.parametrize("package", sorted({*map(package_of, FILES)}))
def test_imports_go_downwards(package):
    files = [path for path in FILES if package_of(path) == package]
    used = {name[1] for path in files for name in imported(path) if name[0] == "stepfold" and len(name) > 1}
    assert [name for name in used - {package, "__version__"} if LEVELS[name] >= LEVELS[package]] == []


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"\bRoute\(", {"runtime/check.py"}),
        (r"move_to_end|popitem\(last", set()),
        (r"perf_counter", {"base/timing.py"}),
        (r"torch\._C\.\w|torch\._ops\.", {"base/torch_private.py"}),
    ],
)
def test_one_home(pattern, homes):
    found = {
        path.relative_to(SOURCE).as_posix() for path in FILES if re.search(rf'(?<!"){pattern}', path.read_text("utf-8"))
    }
    assert found == homes
