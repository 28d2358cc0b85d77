import pytest

from pytest_reeval.sandbox.local import mounts


@pytest.mark.parametrize(
    ("files", "exposed"),
    [
        (["share/tool/versions/1.0/tool"], ["share/tool/versions/1.0/tool"]),
        (["npm/lib/node_modules/t/tool"], ["npm/lib/node_modules/t"]),
        (["npm/lib/node_modules/@a/t/node_modules/b/tool"], ["npm/lib/node_modules/@a/t"]),
        (["my project/node_modules/t/bin/tool"], ["my project/node_modules"]),
        (["local/bin/node", "local/lib/private"], ["local/bin/node"]),
        (["conda/bin/node", "conda/lib/libnode.so.127"], ["conda/bin/node", "conda/lib"]),
    ],
    ids=["native", "global", "scoped", "local", "node", "shared node"],
)
def test_an_installation_is_no_more_than_the_program_needs(tmp_path, files, exposed):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch(0o755)
    program = tmp_path / files[0]
    (tmp_path / program.name).symlink_to(program)
    found = mounts.find_program(program.name, str(tmp_path))
    assert (found.program, found.parts) == (program, tuple(tmp_path / part for part in exposed))
