"""How the supervisor gets into a sandbox that has nothing of ours installed."""

from __future__ import annotations

import functools
import marshal
from importlib.resources import files

MARSHAL_VERSION = 4
"""Every Python 3 that the supervisor runs on reads this one. Only the host ever writes it."""

SUPERVISOR_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
"""Commands have none of these: they are lost with the change to the agent's user."""

_MODULES = "wire clip loop place trees jobs ports files store scope unmarked marks changes main"
"""Each after those that it imports."""

_LOADER = """\
import marshal, sys
if sys.version_info < (3, 8):
    sys.exit("its python3 is older than 3.8")
package = sys.modules["supervisor"] = type(sys)("supervisor")
if not sys.stdin.buffer.peek():
    sys.exit()
for name, source in marshal.load(sys.stdin.buffer):
    module = sys.modules["supervisor." + name] = type(sys)("supervisor." + name)
    module.__package__ = "supervisor"
    setattr(package, name, module)
    exec(compile(source, name, "exec"), vars(module))
module.main(sys.argv[1])
"""


def supervisor_command(python: str = "python3", root: str = "/") -> list[str]:
    """The command line that a backend starts, with its stdin and stdout left to the host.

    The supervisor keeps all of its folders under `root`. Where that is "/" it takes the machine for
    its own, and if it is started as the root user it runs commands as an unprivileged one.
    """
    return [python, "-I", "-S", "-B", "-X", "utf8", "-c", _LOADER, root]


@functools.cache
def supervisor_source() -> bytes:
    """What that command expects first on its stdin."""
    folder = files("pytest_reeval.sandbox.supervisor")
    modules = [(name, (folder / f"{name}.py").read_bytes()) for name in _MODULES.split()]
    return marshal.dumps(modules, MARSHAL_VERSION)
