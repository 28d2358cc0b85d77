"""The sandbox's folders, its user and its resource limits."""

from __future__ import annotations

import os
import stat

AGENT_ID = 10001
AGENT_NAME = "reeval"
FULL_DISK_BYTES = 1 << 20


class SandboxPaths:
    """The sandbox as seen from inside: a whole machine if `root` is "/", or else one folder."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.workspace = os.path.join(root, "reeval/workspace")
        self.private = os.path.join(root, "reeval/private/store")
        self.home = os.path.join(root, "home", AGENT_NAME)
        self.tmp = os.path.join(root, "tmp")
        self.has_own_user = root == "/" and hasattr(os, "getuid") and os.getuid() == 0
        self.env = {"PATH": os.defpath, "LANG": "C.UTF-8", **os.environ}
        self.env.update(HOME=self.home, USER=AGENT_NAME, LOGNAME=AGENT_NAME, TMPDIR=self.tmp)
        # Git is located before the agent runs, since the agent may write to a folder on the PATH.
        self.git = which("git", self.env["PATH"])

    def prepare(self) -> None:
        """Create the folders and, if the supervisor is root, the agent's user."""
        os.umask(0o022)
        for folder in (os.path.dirname(self.private), self.private):
            os.makedirs(folder, 0o700, exist_ok=True)
        self.repair()
        if not self.has_own_user:
            return
        os.chmod(self.tmp, 0o1777)
        for folder in (self.workspace, self.home):
            # If the agent could write to the parent, it could replace this folder or the private
            # one.
            os.chown(os.path.dirname(folder), 0, 0)
            os.chmod(os.path.dirname(folder), 0o755)
            if os.stat(folder).st_uid != AGENT_ID:
                _give_to_agent(folder)
        user = f"{AGENT_NAME}:x:{AGENT_ID}:"
        _add_line("/etc/passwd", f":x:{AGENT_ID}:", f"{user}{AGENT_ID}::{self.home}:/bin/sh")
        _add_line("/etc/group", f":x:{AGENT_ID}:", user)
        _add_line("/etc/hosts", "localhost", "127.0.0.1 localhost\n::1 localhost")
        _add_line("/etc/hosts", os.uname().nodename, f"127.0.1.1 {os.uname().nodename}")

    def repair(self) -> None:
        """Undo an `rm -r` or a `chmod` of the folders that every command needs."""
        for folder in (self.workspace, self.home, self.tmp):
            if os.path.isdir(folder):
                unlock(folder)
            else:
                os.makedirs(folder)

    def become_agent(self) -> None:
        """Change to the agent's user for good, in a process that is about to run a command."""
        if self.has_own_user:
            with open("/proc/self/oom_score_adj", "wb", buffering=0) as preference:
                preference.write(b"1000")
            for pipe in (0, 1, 2):  # Commands need this to open /dev/stdout and the like.
                os.fchown(pipe, AGENT_ID, AGENT_ID)
            os.setgroups([])
            os.setgid(AGENT_ID)
            os.setuid(AGENT_ID)

    def act_as_agent(self) -> None:
        """Take on the agent's file permissions, while staying out of reach of its signals."""
        if self.has_own_user:
            os.setgroups([])
            os.setegid(AGENT_ID)
            os.seteuid(AGENT_ID)

    def oom_kills(self) -> int:
        return self._cgroup("memory.events", "memory/memory.oom_control", key=b"oom_kill")

    def machine_oom_kills(self) -> int:
        """Return the whole machine's count of OOM kills, or 0 if the sandbox can see a cgroup."""
        if self.root != "/" or os.path.isdir("/sys/fs/cgroup"):
            return 0
        return int(contents("/proc/vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)

    def memory_limit(self) -> int:
        return self._cgroup("memory.max", "memory/memory.limit_in_bytes")

    def is_disk_full(self) -> bool:
        """Return whether a folder that the agent writes to is nearly out of bytes or inodes."""
        folders = filter(os.path.isdir, (self.workspace, self.home, self.tmp))
        # A file system that does not count its blocks or inodes reports a total of zero.
        return any(
            (disk.f_blocks and disk.f_bavail * disk.f_frsize < FULL_DISK_BYTES)
            or (disk.f_files and not disk.f_favail)
            for disk in map(os.statvfs, folders)
        )

    def is_near_process_limit(self) -> bool:
        """Return whether so few processes are left under the limit that a fork may fail."""
        limit = self._cgroup("pids.max", "pids/pids.max")
        return 0 < limit * 7 // 8 < self._cgroup("pids.current", "pids/pids.current")

    def refused_forks(self) -> int:
        return self._cgroup("pids.events", "pids/pids.events", key=b"max")

    def _cgroup(self, v2: str, v1: str, key: bytes = b"") -> int:
        """Read a number from the container's own cgroup. Return 0 if there is none."""
        if self.root != "/":
            return 0
        words = (contents(f"/sys/fs/cgroup/{v2}") or contents(f"/sys/fs/cgroup/{v1}")).split()
        if key:
            words = words[words.index(key) + 1 :] if key in words else []
        return int(words[0]) if words and words[0].isdigit() else 0


def which(program: str, path: str) -> str:
    """Return the path of a program, or "" if it is not on `path`."""
    candidates = (os.path.join(folder, program) for folder in path.split(":"))
    return next((c for c in candidates if os.access(c, os.X_OK) and os.path.isfile(c)), "")


def contents(path: str | bytes) -> bytes:
    """Return a file's bytes, or no bytes if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def unlock(folder: str) -> None:
    """Let a folder's owner list it, enter it and write to it."""
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if mode & 0o700 != 0o700:
        os.chmod(folder, mode | 0o700)


def _give_to_agent(top: str) -> None:
    os.chown(top, AGENT_ID, AGENT_ID)
    for folder, folders, files in os.walk(top):
        for name in folders + files:
            os.lchown(os.path.join(folder, name), AGENT_ID, AGENT_ID)


def _add_line(path: str, unless: str, line: str) -> None:
    text = os.fsdecode(contents(path))
    if unless not in text:
        with open(path, "a") as file:
            file.write(f"{line}\n" if text.endswith("\n") or not text else f"\n{line}\n")
