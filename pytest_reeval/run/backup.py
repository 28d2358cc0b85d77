"""A second copy of a live run's files, for when they are deleted under it, as by `git clean`."""

from __future__ import annotations

import marshal
import os
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


class Backup:
    """It is one file with no name, so nothing can delete it and it goes with the process."""

    def __init__(self, folder: Path, place: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=place, buffering=0)  # noqa: SIM115
        self._entries: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def add(self, files: Mapping[str, bytes]) -> None:
        """`files` are by their paths in the run's folder."""
        # The contents follow their sizes as they are, since a copy of them all can be large.
        sizes = marshal.dumps({name: len(data) for name, data in files.items()})
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            if all(self._file.write(data) == len(data) for data in (sizes, *files.values())):
                self._entries.append((start, len(sizes)))

    def add_existing(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.is_file, paths):
            self.add({str(path.relative_to(self._folder)): path.read_bytes()})

    def pad(self, size: int) -> None:
        """Hold so much more of the disk until it is closed, with bytes that do not compress."""
        block = os.urandom(min(size, 2**17))
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            for _ in range(size // (len(block) or 1)):
                self._file.write(block)

    def restore(self, but: Sequence[str] = ()) -> bool:
        """Write again what is missing, `but` for these folders, and say whether anything was."""
        was_missing = False
        for start, length in list(self._entries):
            offset = start + length
            for name, size in marshal.loads(os.pread(self._file.fileno(), length, start)).items():
                path = f"{self._folder}/{name}"
                if not os.path.exists(path) and not name.startswith(tuple(but)):
                    was_missing = True
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    Path(path).write_bytes(os.pread(self._file.fileno(), size, offset))
                offset += size
        return was_missing

    def close(self) -> None:
        self._file.close()
