import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "ratejax"
# A package may import those of a lower level. Models and data know nothing of each other.
LEVELS = {"core": 0, "objectives": 1, "analysis": 2, "runs": 3, "models": 4, "data": 4}
LEVELS |= {"training": 5, "plots": 6, "evaluation": 7, "studies": 7, "cli": 8}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{start}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "ratejax")


def test_imports_point_only_down():
    edges = {(x.parent.name, y) for x in PACKAGE.glob("*/*.py") for y in imported_packages(x)}
    assert ("objectives", "core") in edges
    assert {(x, y) for x, y in edges if x != y and LEVELS[y] >= LEVELS[x]} == set()
