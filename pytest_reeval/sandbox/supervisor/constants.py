"""What the host must know of the supervisor, without importing what only Unix has."""

FOUND = b"+"
"""Comes before a file's contents, which tells an empty file from none."""

WHOLE, TRUNCATED = b"w", b"t"
"""Ends a diff, and tells whether its patch was cut."""

REFUSED = 64
"""The exit code of a function that was asked for the impossible. Its stderr says why."""

DEATH_TIMEOUT = 5.0
"""How long to wait for killed processes. One that is stuck in the kernel may never go."""

CACHE_FOLDERS = frozenset(b"__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis".split())
DEPENDENCY_FOLDERS = frozenset(b"node_modules .pnpm-store .venv venv .tox .nox .gradle".split())
TOOL_FOLDERS = CACHE_FOLDERS | DEPENDENCY_FOLDERS | {b".git", b"bower_components", b"site-packages"}
"""The folders that tools fill, and in which nobody's own work is expected."""

TOO_LARGE = b"pytest-reeval keeps no copy of a file this large:"
"""Starts the note that a mark has in place of such a file."""

MAY_BE_QUICK = ("read", "read_ends", "write", "mark", "diff", "empty_folders")
QUICK_BYTES = 1 << 18
"""The most that a function takes in, reads or prints without a fork."""

DONE = b"+"
"""Comes before the output of a function that was quick."""
