"""The rules that keep each feature in one place."""

import ast
from collections import Counter

from tests import ROOT

SOURCE = ROOT / "src" / "leapwatch"
TREES = {f.relative_to(SOURCE): ast.parse(f.read_text("utf-8")) for f in SOURCE.rglob("*.py")}
# Each may import only from those before it.
ORDER = """
    _types _pickles _arguments _numerics _report _timing _compat _display _wrapper _model _programs
    _record _driver _warmup _backends _checkpoint _trace _geometry _inspection _findings _check
    _benchmark _sampling _replay _diagnose _plots _compare _tune _page _watch _cli __init__ __main__
""".split()  # noqa: SIM905


def package(file):
    return file.parts[0].removesuffix(".py")


def nodes(*kinds):
    return [(f, n) for f, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kinds)]


def test_a_package_imports_only_from_those_before_it():
    imports = [(f, n.module) for f, n in nodes(ast.ImportFrom)]
    imports += [(f, alias.name) for f, n in nodes(ast.Import) for alias in n.names]
    ours = [(f, f"{name}.__init__".split(".")[1]) for f, name in imports if "leapwatch" in name]
    assert ours
    assert not [(f, name) for f, name in ours if ORDER.index(name) > ORDER.index(package(f))]


def test_no_package_touches_the_private_attributes_of_another():
    owners = {}
    for file, node in nodes(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self":
            owners.setdefault(node.attr, set()).add(package(file))
    for file, node in nodes(ast.FunctionDef):
        owners.setdefault(node.name, set()).add(package(file))
    used = [(f, n.attr) for f, n in nodes(ast.Attribute)]
    # As in getattr(run, "_recording"). A key into a released pickle's state is no attribute.
    keys = {n.slice for _, n in nodes(ast.Subscript)}
    used += [(f, n.value) for f, n in nodes(ast.Constant) if type(n.value) is str and n not in keys]
    private = [(f, name) for f, name in used if name[:1] == "_" and name[:2] != "__"]
    # _compat names NumPyro's private attributes and _pickles old modules, some spelled like ours.
    foreign = [(f, name) for f, name in private if package(f) not in owners.get(name, [package(f)])]
    assert not [(f, name) for f, name in foreign if package(f) not in ("_compat", "_pickles")]


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]


def test_every_package_says_what_it_is_for():
    assert all(ast.get_docstring(tree) for tree in TREES.values())


def test_few_annotations_hold_any():
    found = [n.annotation for _, n in nodes(ast.arg, ast.AnnAssign)]
    found += [n.returns for _, n in nodes(ast.FunctionDef)]
    names = [{getattr(part, "id", None) for part in ast.walk(n)} for n in found if n]
    assert sum("Any" in each for each in names) / len(names) <= 0.12
