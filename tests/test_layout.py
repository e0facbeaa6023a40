"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import pathlib
import re

import penzai_jit as pj

PACKAGE = pathlib.Path(pj.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
NODES = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree)]
PYTHONS_OWN = {"_abc_impl", "_fields", "_getframe", "_make", "_replace"}


def is_private(name):
    return name.isidentifier() and name[0] == "_" != name and not name.endswith("__")


def names_defined_by(node):
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            yield node.name
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
            yield node.attr
        case ast.Assign(targets=[ast.Name(id="__slots__")]):
            yield from (x.value for x in node.value.elts if isinstance(x, ast.Constant))


def attributes_read_by(node):
    match node:
        case ast.Attribute():
            yield node.attr
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr")):
            yield from (x.value for x in node.args[1:2] if isinstance(x, ast.Constant))
        case ast.Call(func=ast.Attribute(attr="attrgetter")):
            yield from (x.value for x in node.args if isinstance(x, ast.Constant))


def test_other_libraries_private_attributes_are_read_in_one_file():
    known = PYTHONS_OWN.union(*(names_defined_by(node) for _, node in NODES))
    readers = {
        path.relative_to(PACKAGE).as_posix()
        for path, node in NODES
        for name in attributes_read_by(node)
        if is_private(name) and name not in known
    }
    assert readers == {"_base/internals.py"}


def test_no_private_module_of_another_library_is_imported():
    modules = set()
    for _, node in NODES:
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.update(f"{node.module}.{alias.name}" for alias in node.names)
    assert "jax.extend.core" in modules
    assert [x for x in modules if any(map(is_private, x.split(".")))] == []


def test_each_folder_has_its_tests():
    folders = {x.parent.name[1:] for x in PACKAGE.glob("_*/__init__.py")}
    tested = {x.parent.name for x in pathlib.Path(__file__).parent.glob("*/test_*.py")}
    assert folders | {"lm", "editing", "frameworks"} == tested


def test_the_files_that_the_architecture_names_exist():
    root = pathlib.Path(__file__).parent.parent
    page = (root / "docs/architecture.md").read_text()
    names = set(re.findall(r"[\w/]+\.py\b|(?<=`)[\w/]+/(?=`)", page))
    paths = [*PACKAGE.rglob("*.py"), *(root / "tests").rglob("*.py")]
    listing = "\n".join(path.as_posix() for path in paths)
    assert len(names) > 50
    assert [name for name in names if f"/{name}" not in listing] == []
