import ast
import marshal
import subprocess
import sys

from pytest_reeval.sandbox.bootstrap import (
    SOURCE_WAIT_SECONDS,
    supervisor_command,
    supervisor_source,
)
from pytest_reeval.sandbox.supervisor.multiplexer import HEADER


def test_the_supervisor_is_written_for_python_3_8():
    for name, source in marshal.loads(marshal.loads(supervisor_source())[0]):
        ast.parse(source, name, feature_version=(3, 8))


def test_it_imports_nothing_slow_and_exits_at_the_end_of_stdin(tmp_path):
    python, *arguments = supervisor_command(sys.executable, str(tmp_path))
    done = subprocess.run(
        [python, "-X", "importtime", *arguments], input=supervisor_source(), capture_output=True
    )
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0
    assert "select" in imported
    assert not imported & {"re", "enum", "typing", "collections", "functools", "warnings"}


def test_it_does_not_wait_for_ever_to_be_sent(tmp_path):
    command = supervisor_command(sys.executable, str(tmp_path))
    impatient = [word.replace(f"{SOURCE_WAIT_SECONDS})", "0)") for word in command]

    with subprocess.Popen(impatient, stdin=subprocess.PIPE) as process:
        assert process.wait(timeout=60) == 0


def test_bytecode_is_used_again_only_by_the_python_that_made_it(tmp_path):
    def compiled_after(bytecode):
        with subprocess.Popen(
            supervisor_command(sys.executable, str(tmp_path)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            process.stdin.write(supervisor_source(bytecode))
            process.stdin.flush()
            _, _, length = HEADER.unpack(process.stdout.read(HEADER.size))
            return b"".join(process.stdout.read(length).split(b"\0", 3)[3:])

    bytecode = compiled_after(b"")
    assert bytecode.startswith(sys.version.encode())
    assert compiled_after(bytecode) == b""
    assert compiled_after(b"3.0.1\0of another Python").startswith(sys.version.encode())
