"""Only `compat` touches the private state of pytest, xdist, execnet and other plugins."""

import ast
import re
from pathlib import Path

import pytest

import pytest_reeval

PACKAGE = Path(pytest_reeval.__file__).parent
PLUGIN = PACKAGE / "pytest_plugin"

MODULES = re.compile(r"_pytest|xdist|execnet|pytest_asyncio\.|pytest_timeout|vscode_pytest")
XDIST_ATTRIBUTES = {"sched", "nodemanager", "notify_inproc", "ensure_teardown", "spec"}
OWN_OBJECTS = {"self", "cls", "super()"}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "getfixturevalue"}


def is_private(name):
    """Dunders, this plugin's own names and `os._exit` do not count."""
    return bool(re.match(r"_(?!_|reeval|exit$)\w", name))


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def private_uses(source, *, is_in_the_plugin=True):
    tree = ast.parse(source)
    modules = set(imported_modules(tree))
    yield from filter(MODULES.match, modules)
    if not is_in_the_plugin and "pytest" not in modules:
        return
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) in OWN_OBJECTS}
    for node in attributes:
        is_foreign = is_private(node.attr) and node.attr not in own
        if is_foreign or (is_in_the_plugin and node.attr in XDIST_ATTRIBUTES):
            yield node.attr
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func).rpartition(".")[2]
        names = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
        if function in BY_NAME:
            yield from filter(is_private, names)
        elif function == "get_plugin":
            # These two are pytest's `Config` and `Session`, which are public.
            yield from (n for n in names if not re.match(r"reeval-|pytestconfig$|session$", n))


def test_no_module_outside_compat_touches_private_state():
    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.parent != PLUGIN / "compat"
        for name in private_uses(path.read_bytes(), is_in_the_plugin=PLUGIN in path.parents)
    ]

    assert found == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from _pytest.runner import SetupState", ["_pytest.runner"]),
        ("def f():\n    import xdist.workermanage", ["xdist.workermanage"]),
        ("item.session._setupstate", ["_setupstate"]),
        ("getattr(finder, '_must_rewrite', None)", ["_must_rewrite"]),
        ("request.getfixturevalue('_session_scoped_runner')", ["_session_scoped_runner"]),
        ("node.nodemanager.roots", ["nodemanager"]),
        ("config.pluginmanager.get_plugin('dsession')", ["dsession"]),
        ("self._own = item.__class__; manager.get_plugin('reeval-reporter')", []),
    ],
)
def test_each_kind_of_use_is_found(source, found):
    assert list(private_uses(source)) == found
