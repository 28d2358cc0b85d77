"""The users that commands run as.

Accounts are read from their files, because the C library would load the image's modules to look one
up, and root can replace those.
"""

from __future__ import annotations

import os

from .constants import RefusedRequest

AGENT_ID = 10001
AGENT_NAME = "reeval"


class User:
    def __init__(self, name: str, uid: int, gid: int, groups: list[int], home: str) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.groups = groups
        self.home = home

    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}

    def open_way_to(self, path: str) -> None:
        """Let this user pass through a folder and those above it, though not list them."""
        while self.uid and path != "/":
            found = os.stat(path)
            is_in_group = found.st_gid in (self.gid, *self.groups)
            bit = 0o100 if found.st_uid == self.uid else 0o010 if is_in_group else 0o001
            if not found.st_mode & bit:
                os.chmod(path, found.st_mode | bit)
            path = os.path.dirname(path)


def find(wanted: str) -> User:
    """Look up "user" or "user:group" as Docker does. Each is a name or a number."""
    name, _, group = wanted.partition(":")
    accounts = [*_rows("/etc/passwd", 7), ["root", "x", "0", "0", "", "/root", ""]]
    accounts.append([AGENT_NAME, "x", str(AGENT_ID), str(AGENT_ID), "", "/", ""])
    if name.isdigit():
        accounts.append([f"user{name}", "x", str(int(name)), "0", "", "/", ""])
    name, _, uid, gid, _, home, _ = _row(accounts, name, "user")
    groups = _rows("/etc/group", 4)
    if group:
        gid = group if group.isdigit() else _row(groups, group, "group")[2]
    others = [] if group else [int(row[2]) for row in groups if name in row[3].split(",")]
    return User(name, int(uid), int(gid), others, home)


def register(user: User) -> None:
    """Give a user and its group an entry if they have none, since many programs fail without."""
    entry = f"{user.name}:x:{user.uid}:{user.gid}::{user.home}:/bin/sh"
    if all(int(row[2]) != user.uid for row in _rows("/etc/passwd", 7)):
        append_line("/etc/passwd", entry)
    if all(int(row[2]) != user.gid for row in _rows("/etc/group", 4)):
        append_line("/etc/group", f"{user.name}:x:{user.gid}:")


def append_line(path: str, line: str) -> None:
    with open(path, "ab+") as file:
        file.seek(max(file.tell() - 1, 0))
        file.write(b"\n" * (file.read() not in (b"", b"\n")) + os.fsencode(line) + b"\n")


def _rows(path: str, width: int) -> list[list[str]]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        rows = [os.fsdecode(line).strip().split(":") for line in file]
    return [row for row in rows if len(row) == width and row[2].isdigit()]


def _row(rows: list[list[str]], wanted: str, kind: str) -> list[str]:
    for row in rows:
        if int(row[2]) == int(wanted) if wanted.isdigit() else row[0] == wanted:
            return row
    known = ", ".join(list(dict.fromkeys(row[0] for row in rows))[:40])
    raise RefusedRequest(f'the sandbox has no {kind} "{wanted}". Its {kind}s are: {known}')
