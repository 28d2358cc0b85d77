import subprocess
import sys

MANY_FILES = """
import os, resource
from pytest_reeval.attempt.io_loop import IoLoop
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
IoLoop().stop()
print(len([os.dup(0) for _ in range(900)]))
"""


def test_it_can_open_more_files_than_a_process_starts_with_on_macos():
    assert subprocess.check_output([sys.executable, "-c", MANY_FILES], input=b"") == b"900\n"
