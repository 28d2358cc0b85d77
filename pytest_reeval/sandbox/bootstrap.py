"""How the supervisor gets into a sandbox that has nothing of ours installed."""

from __future__ import annotations

import functools
import marshal
from importlib.resources import files

MARSHAL_VERSION = 4
"""Every Python 3 that the supervisor runs on reads this one. Only the host ever writes it."""

SUPERVISOR_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
"""Commands have none of these: they are lost with the change to the agent's user."""

PYTHON_OPTIONS = ("-I", "-S", "-B", "-X", "utf8")

_MODULES = """
    constants multiplexer clip loop paths processes children jobs ports
    files search store tracked_files unmarked marks changes functions main
"""
"""Each after those that it imports."""

SOURCE_TIMEOUT = 900
"""An engine that crashes as it starts a container may forget it, and leave its stdin open."""

_LOADER = f"""\
import marshal, select, sys
if sys.version_info < (3, 8):
    sys.exit("its python3 is older than 3.8")
package = sys.modules["supervisor"] = type(sys)("supervisor")
if not select.select([0], [], [], {SOURCE_TIMEOUT})[0] or not sys.stdin.buffer.peek():
    sys.exit()
sources, bytecode = marshal.load(sys.stdin.buffer)
version, _, compiled = bytecode.partition(b"\\0")
if version == sys.version.encode():
    modules, bytecode = marshal.loads(compiled), b""
else:
    modules = [(name, compile(source, name, "exec")) for name, source in marshal.loads(sources)]
    bytecode = sys.version.encode() + b"\\0" + marshal.dumps(modules)
for name, code in modules:
    module = sys.modules["supervisor." + name] = type(sys)("supervisor." + name)
    module.__package__ = "supervisor"
    setattr(package, name, module)
    exec(code, vars(module))
module.main(sys.argv[1], bytecode)
"""


def supervisor_command(python: str = "python3", root: str = "/") -> list[str]:
    """The command line that a backend starts, with its stdin and stdout left to the host.

    The supervisor keeps all of its folders under `root`. Where that is "/" it takes the machine for
    its own, and if it is started as the root user it runs commands as an unprivileged one.
    """
    return [python, *PYTHON_OPTIONS, "-c", _LOADER, root]


def supervisor_source(bytecode: bytes = b"") -> bytes:
    """What that command expects first on its stdin.

    Compiling is half of its start, so it takes what an earlier one made of the source, if that
    had the same Python.
    """
    return marshal.dumps((_sources(), bytecode), MARSHAL_VERSION)


@functools.cache
def _sources() -> bytes:
    folder = files("pytest_reeval.sandbox.supervisor")
    modules = [(name, (folder / f"{name}.py").read_bytes()) for name in _MODULES.split()]
    return marshal.dumps(modules, MARSHAL_VERSION)
