"""The arguments of bwrap that decide which files a sandbox sees. By default it sees none."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.sandbox.supervisor.paths import SandboxPaths
from pytest_reeval.sandbox.supervisor.users import AGENT_ID, AGENT_NAME

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PATH = f"/opt/reeval/bin:{SYSTEM_PATH}"
HOSTNAME = "sandbox"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_ETC = """
    alternatives ca-certificates/extracted crypto-policies fonts java* ld.so.cache maven/logging
    maven/m2.conf mime.types os-release pki/ca-trust pki/tls/cert.pem pki/tls/certs
    pki/tls/openssl.cnf protocols services ssl/cert.pem ssl/certs ssl/openssl.cnf
"""
"""The rest of /etc stays out, since it has the machine's variables, tokens and agent settings."""

_INSIDE = SandboxPaths("/")
_OWN_ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\n"
    f"{AGENT_NAME}:x:{AGENT_ID}:{AGENT_ID}::{_INSIDE.home}:/bin/sh\n",
    "group": f"root:x:0:\n{AGENT_NAME}:x:{AGENT_ID}:\n",
    "hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {HOSTNAME}\n",
}


@dataclass(frozen=True)
class Installation:
    """A program of the host, and the least of the host's files that it needs."""

    program: Path
    """The program's path, with every symlink resolved."""

    base: Path
    """The parts work anywhere, as long as they keep their paths relative to this folder."""

    parts: tuple[Path, ...]


def find_program(name: str, path: str | None) -> Installation | None:
    """Locate a program. Its parts are never a whole prefix, which may be ~/.local or the home."""
    if not (found := shutil.which(name, path=path)):
        return None
    program = Path(os.path.realpath(found))
    if "node_modules" in program.parts:
        modules = Path(*program.parts[: program.parts.index("node_modules") + 1])
        # A global package holds its own dependencies. Those of any other lie beside it.
        is_global = modules.parent.name == "lib"
        first, *rest = program.relative_to(modules).parts
        package = modules / first / rest[0] if first.startswith("@") else modules / first
        return Installation(program, modules.parent, (package if is_global else modules,))
    prefix = program.parent.parent
    if name == "node" and any(prefix.glob("lib/libnode.so*")):
        return Installation(program, prefix, (program, prefix / "lib"))
    return Installation(program, program.parent, (program,))


def folders_to_hide(project: Path) -> list[str]:
    """Return the user's folders that lie within the system's, as /usr/src/app does."""
    repositories = [folder for folder in project.parents if os.path.exists(folder / ".git")]
    private = (project, *repositories, Path(os.path.expanduser("~")), Path(tempfile.gettempdir()))
    real = (Path(os.path.realpath(folder)) for folder in private)
    return sorted({str(folder) for folder in real if _is_within(folder.parent, _SYSTEM)})


@functools.cache
def host_arguments(names: tuple[str, ...], hidden: tuple[str, ...], path: str | None) -> list[str]:
    """Mount the system's folders except `hidden`, and the named programs that are on `path`."""
    hidden = (*hidden, "/usr/local/etc")
    return [*_system(hidden), *(word for name in names for word in _program(name, hidden, path))]


def _system(hidden: tuple[str, ...]) -> Iterator[str]:
    for folder in _SYSTEM:
        if os.path.islink(folder):
            yield from ("--symlink", os.readlink(folder), folder)
        else:
            yield from ("--ro-bind-try", folder, folder)
    for pattern in _ETC.split():
        for found in Path("/etc").glob(pattern):
            yield from _mount("--ro-bind-try", found, found)
    for folder in hidden:
        if os.path.isdir(folder) and not _is_within(Path(folder).parent, hidden):
            yield from ("--tmpfs", folder, "--remount-ro", folder)


def _program(name: str, hidden: tuple[str, ...], path: str | None) -> Iterator[str]:
    if not (found := find_program(name, path)):
        return
    program = found.program
    if not _is_within(program, _SYSTEM) or _is_within(program, hidden):
        base = Path("/opt/reeval/programs", name)
        program = base / program.relative_to(found.base)
        for part in found.parts:
            yield from _mount("--ro-bind", part, base / part.relative_to(found.base))
    yield from _mount("--symlink", program, f"/opt/reeval/bin/{name}")


def sandbox_arguments(folder: str, network: bool) -> Iterator[str]:
    """Create the sandbox's own folders and user accounts in `folder`, and mount them."""
    outside = SandboxPaths(folder)
    yield from ("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev")
    yield from ("--perms", "1777", "--tmpfs", "/dev/shm")
    yield from _mount("--symlink", _INSIDE.tmp, "/var/tmp")
    for name in ("workspace", "home", "tmp", "private"):
        os.makedirs(getattr(outside, name), 0o700 if name == "private" else 0o755, exist_ok=True)
        yield from _mount("--bind", getattr(outside, name), getattr(_INSIDE, name))
    # No `rm -r`, `find` or glob gets through a folder that it cannot list.
    yield from ("--chmod", "0111", os.path.dirname(_INSIDE.private))
    for name, text in _OWN_ETC.items():
        file = Path(folder, name)
        file.write_text(text)
        file.chmod(0o644)
        yield from _mount("--ro-bind", file, f"/etc/{name}")
    if network:
        yield from _mount("--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf")


def _mount(how: str, source: str | Path, target: str | Path) -> tuple[str, ...]:
    """Create the parents first, or bwrap may make ones that only their owner can enter."""
    return "--dir", os.path.dirname(target), how, str(source), str(target)


def _is_within(path: Path, folders: Iterable[str]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
