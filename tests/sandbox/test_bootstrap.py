import ast
import marshal
import subprocess
import sys

from pytest_reeval.sandbox.bootstrap import supervisor_command, supervisor_source


def test_the_supervisor_is_written_for_python_3_8():
    for name, source in marshal.loads(supervisor_source()):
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
