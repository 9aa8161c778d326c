"""The sources' folders depend on each other only as the design page says."""

import ast
import graphlib
import re
from collections import defaultdict

import runs

SOURCES = runs.DOCS.parent / "src"
PACKAGE = runs.DOCS.parent / "python" / "longtune"
DESIGN = (runs.DOCS / "design.md").read_text()
ORDER = re.findall(r"^\| `src/(\w+)`", DESIGN, re.MULTILINE)
PYTHON_ORDER = re.findall(r"^\| `python/longtune/(\w+)`", DESIGN, re.MULTILINE)
OPEN_TO_ALL = ("errors", "_engine")
MOST_UNITS = 20


def includes():
    """Each source's path, with each path that it includes."""
    for source in SOURCES.glob("*/**/*.*"):
        for included in re.findall(r'^#include [<"](.*)[>"]', source.read_text(), re.MULTILINE):
            yield source.relative_to(SOURCES).as_posix(), included


def place(path):
    folder = path.partition("/")[0]
    return ORDER.index(folder) if folder in ORDER else -1


def test_the_design_page_has_every_folder():
    assert sorted(ORDER) == sorted(folder.name for folder in SOURCES.iterdir())


def test_a_folder_includes_only_those_above_it():
    assert [pair for pair in includes() if place(pair[1]) > place(pair[0])] == []


def test_pytorch_stays_in_its_back_ends():
    users = {source for source, included in includes() if re.match("ATen/|c10/|torch/", included)}
    assert {source.rpartition("/")[0] for source in users} == {"backend/torch", "backend/cuda"}


def sources_naming(pattern):
    """Comments do not count."""
    return {
        source.relative_to(SOURCES).as_posix()
        for source in SOURCES.glob("*/**/*.*")
        if re.search(pattern, re.sub("//.*", "", source.read_text()))
    }


def test_options_are_read_by_name_only_in_their_folder():
    """Other folders take typed settings. The adapter only hands all options on to the front."""
    by_name = sources_naming(r"\bOptions\b|current_options|all_options|options/options\.h")
    outside = {source for source in by_name if not source.startswith("options/")}
    assert outside == {"front/front_adapter.cpp"}


def test_the_public_front_is_known_only_to_its_adapter():
    outside = {source for source in sources_naming(r"\bFront\b") if not source.startswith("front/")}
    assert outside == {"commands/run.cpp", "bindings/module.cpp"}


def imports():
    """Each Python module, with each name that it imports from longtune, also inside functions."""
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for package, _, imported in (name.partition(".") for name in names):
                if package == "longtune" and imported.partition(".")[0] not in OPEN_TO_ALL:
                    yield module, imported


def python_place(name):
    """The package's top level comes last."""
    folder = name.partition(".")[0]
    return PYTHON_ORDER.index(folder) if folder in PYTHON_ORDER else len(PYTHON_ORDER)


def python_folder(name):
    """The innermost folder in a dotted name."""
    path = PACKAGE.joinpath(*name.split("."))
    return next(folder for folder in (path, *path.parents) if (folder / "__init__.py").exists())


def test_the_design_page_has_every_python_folder():
    assert sorted(PYTHON_ORDER) == sorted({file.parent.name for file in PACKAGE.glob("*/*.py")})


def test_a_python_folder_imports_only_those_above_it():
    assert [pair for pair in imports() if python_place(pair[1]) > python_place(pair[0])] == []


def test_no_python_folders_import_each_other():
    """This holds subfolders too, which the design page does not order."""
    needs = defaultdict(set)
    for module, imported in imports():
        needs[python_folder(module)] |= {python_folder(imported)} - {python_folder(module)}
    graphlib.TopologicalSorter(needs).prepare()


def test_no_folder_has_too_many_units():
    """A source and its header are one unit."""
    units = defaultdict(set)
    for path in [*SOURCES.rglob("*"), *PACKAGE.rglob("*")]:
        if path.is_file() and path.parent.name != "__pycache__":
            units[path.parent].add(path.stem)
    assert [folder for folder, names in units.items() if len(names) > MOST_UNITS] == []
