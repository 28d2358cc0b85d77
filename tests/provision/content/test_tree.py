import io
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval import ReevalError
from pytest_reeval.provision.content import tree
from pytest_reeval.provision.content.cache import cached
from pytest_reeval.provision.content.tree import TreeEntry, read_archive, write_archive
from pytest_reeval.spec.declared import Invalid
from pytest_reeval.spec.validators import sandbox_path

from ...seeded import seeded

names = st.text("aé -\n~", min_size=1, max_size=80)
items = st.builds(TreeEntry, st.binary(), st.sampled_from(["file", "executable"])) | st.builds(
    TreeEntry, names.map(str.encode), st.just("symlink")
)


def archive(files):
    with tempfile.NamedTemporaryFile() as file:
        write_archive(files.items(), Path(file.name))
        return io.BytesIO(file.read())


@seeded()
@given(st.dictionaries(st.lists(names, min_size=1, max_size=4).map("/".join), items, max_size=5))
def test_a_tree_survives_an_archive(files):
    assert read_archive(archive(files), "it") == files


@seeded()
@given(st.lists(st.sampled_from(["a", ".", "..", "/", "~", "\\"]), max_size=8).map("".join))
def test_a_path_that_is_accepted_stays_inside(path):
    try:
        tidy = sandbox_path(path)
    except Invalid:
        assert ".." in path or "\\" in path or path.startswith("/")
    else:
        assert f"{os.path.normpath(os.path.join('/top', tidy))}/".startswith("/top/")


def test_devices_and_hard_links_are_left_out_of_an_archive():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for kind in (tarfile.CHRTYPE, tarfile.FIFOTYPE, tarfile.LNKTYPE):
            member = tarfile.TarInfo("odd")
            member.type, member.linkname = kind, "/elsewhere"
            tar.addfile(member)
    out.seek(0)
    assert read_archive(out, "it") == {}


def test_an_archive_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tree, "MAX_ARCHIVE_BYTES", 2**20)
    with pytest.raises(ReevalError, match="it has more than 1 MB"):
        read_archive(archive({"a": TreeEntry(bytes(2**20)), "b": TreeEntry(b"x")}), "it")


def test_the_cache_keeps_nothing_half_written_or_long_unused(host):
    def fail(path):
        path.write_text("half")
        raise KeyError

    with pytest.raises(KeyError):
        cached(host, "a", fail)
    old = cached(host, "a", lambda path: path.write_text("whole"))
    assert cached(host, "a", fail).read_text() == "whole"
    os.utime(old, (0, 0))
    new = cached(host, "b", lambda path: path.mkdir())
    assert list(new.parent.iterdir()) == [new]
