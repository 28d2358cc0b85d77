import pytest

from pytest_reeval.sandbox.supervisor import paths

V1 = {
    "memory/memory.oom_control": b"oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
    "memory/memory.limit_in_bytes": b"4294967296\n",
    "pids/pids.max": b"1024\n",
    "pids/pids.current": b"1000\n",
    "pids/pids.events": b"max 7\n",
}
V2 = {
    "memory.events": b"low 0\nhigh 0\nmax 31\noom 5\noom_kill 2\noom_group_kill 0\n",
    "memory.max": b"4294967296\n",
    "pids.max": b"1024\n",
    "pids.current": b"1000\n",
    "pids.events": b"max 7\n",
}
UNLIMITED = {"memory.max": b"max\n", "pids.max": b"max\n", "pids.current": b"1000\n"}


@pytest.mark.parametrize(
    ("root", "files", "expected"),
    [
        ("/", V1, (2, 4 << 30, True, 7)),
        ("/", V2, (2, 4 << 30, True, 7)),
        ("/", UNLIMITED, (0, 0, False, 0)),
        ("/a/folder", V2, (0, 0, False, 0)),
    ],
    ids=["v1", "v2", "unlimited", "not its own"],
)
def test_reads_its_cgroup(monkeypatch, root, files, expected):
    monkeypatch.setattr(
        paths, "contents", lambda path: files.get(path.removeprefix("/sys/fs/cgroup/"), b"")
    )
    here = paths.SandboxPaths(root)
    assert (
        here.oom_kills(),
        here.memory_limit(),
        here.is_near_process_limit(),
        here.refused_forks(),
    ) == expected
