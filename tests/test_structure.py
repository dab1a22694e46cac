"""The source keeps the shape that CONTRIBUTING.md describes, and its public names are documented."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import jaxsim

SOURCE = Path(jaxsim.__file__).parent
# A part may import only from those on earlier lines, or on its own.
FLOORS = [
    "_warn _extras _types _progress _hardware _limits",
    "_linalg _devices",
    "_inputs",
    "_measures _arithmetic _results",
    "_placement",
    "_moments",
    "_engine",
    "_functions _analysis _streaming _pool _segments _outliers",
    "_training gram stats streaming",
    "_torch",
    "objectives torch",
    "_check",
    "measures _io",
    "io _plot _capture _pretrained",
    "plot capture pretrained",
    "__init__",
    "_cli",
    "__main__",
]
FLOOR_OF = {part: number for number, line in enumerate(FLOORS) for part in line.split()}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == "jaxsim":
            yield from (name.name if name.name in FLOOR_OF else "__init__" for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jaxsim."):
            yield node.module.removeprefix("jaxsim.")


def test_imports_run_one_way_and_enter_the_engine_by_its_door():
    faults = []
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            goes_up = FLOOR_OF[module.partition(".")[0]] > FLOOR_OF[part]
            if goes_up or (module.startswith("_engine.") and part != "_engine"):
                faults.append(f"{path.relative_to(SOURCE)} imports {module}")
    assert not faults


def public_functions():
    for name in jaxsim.__all__:
        item = getattr(jaxsim, name)
        members = (
            {f"{name}.{inner}": getattr(item, inner) for inner in item.__all__} if inspect.ismodule(item) else None
        )
        for path, public in (members or {name: item}).items():
            if inspect.isclass(public):
                methods = inspect.getmembers(public, inspect.isfunction)
                yield from ((f"{path}.{method}", f) for method, f in methods if not method.startswith("_"))
            else:
                yield path, public


@pytest.mark.parametrize("name, function", dict(public_functions()).items(), ids=dict(public_functions()))
def test_a_public_docstring_describes_each_argument_and_the_result(name, function):
    text = inspect.getdoc(function)
    signature = inspect.signature(function)
    for parameter in signature.parameters.values():
        if parameter.name != "self":
            assert re.search(rf"^    \**{parameter.name}: ", text, re.MULTILINE), parameter.name
    assert signature.return_annotation in (None, "None") or re.search(r"^(Returns|Yields):", text, re.MULTILINE)
