"""A second copy of a live run's files, in case they are deleted, for example by `git clean`."""

from __future__ import annotations

import marshal
import os
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


class Backup:
    """Keeps the copy in a file with no name, which cannot be deleted and goes with the process."""

    def __init__(self, folder: Path, temporary_folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=temporary_folder, buffering=0)  # noqa: SIM115
        self._entries: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def add(self, files: Mapping[str, bytes]) -> None:
        """Copy files, which are given by their paths in the run's folder."""
        # The contents are written one by one, because joining them could take much memory.
        sizes = marshal.dumps({name: len(data) for name, data in files.items()})
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            if all(self._file.write(data) == len(data) for data in (sizes, *files.values())):
                self._entries.append((start, len(sizes)))

    def add_existing(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.is_file, paths):
            self.add({str(path.relative_to(self._folder)): path.read_bytes()})

    def pad(self, size: int) -> None:
        """Occupy `size` more bytes until the backup is closed, with data that cannot compress."""
        block = os.urandom(min(size, 2**17))
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            for _ in range(size // (len(block) or 1)):
                self._file.write(block)

    def restore(self, skipped: Sequence[str] = ()) -> bool:
        """Write the missing files again, except in `skipped` folders. Return whether any were."""
        was_missing = False
        for start, length in list(self._entries):
            offset = start + length
            for name, size in marshal.loads(os.pread(self._file.fileno(), length, start)).items():
                path = f"{self._folder}/{name}"
                if not os.path.exists(path) and not name.startswith(tuple(skipped)):
                    was_missing = True
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    Path(path).write_bytes(os.pread(self._file.fileno(), size, offset))
                offset += size
        return was_missing

    def close(self) -> None:
        self._file.close()
