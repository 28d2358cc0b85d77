"""What the host must know of the supervisor, without importing what only Unix has."""

FOUND = b"+"
"""Comes before a file's contents, which tells an empty file from none."""

WHOLE, TRUNCATED = b"w", b"t"
"""Ends a diff, and tells whether its patch was cut."""

REFUSED = 64
"""The exit code of a function that was asked for the impossible. Its stderr says why."""

DEATH_TIMEOUT = 5.0
"""How long to wait for killed processes. One that is stuck in the kernel may never go."""

MAX_PATHS = 20
"""How many changed paths that no diff shows are named."""

IN_TMP = "$TMPDIR/"
"""Starts such a path in the temporary folder, as "~/" does one in the home folder."""

MAY_BE_QUICK = ("read", "write", "mark", "diff")
QUICK_BYTES = 1 << 18
"""The most that a function takes in, reads or prints without a fork."""

DONE = b"+"
"""Comes before the output of a function that was quick."""
