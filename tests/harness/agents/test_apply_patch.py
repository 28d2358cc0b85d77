from pytest_reeval.harness.agents.apply_patch import changes

PATCH = """\
*** Begin Patch
*** Add File: src/my notes.txt
+one
++two
+*** Add File: not a heading
*** Update File: a.txt
@@
-old
+new
*** Delete File: b.txt
*** End Patch
"""


def test_each_file_is_a_write_or_an_edit():
    content = "one\n+two\n*** Add File: not a heading\n"

    assert list(changes(PATCH)) == [
        ("write", {"path": "src/my notes.txt", "content": content}),
        ("edit", {"path": "a.txt", "patch": "@@\n-old\n+new\n"}),
        ("edit", {"path": "b.txt", "patch": ""}),
    ]


def test_other_text_changes_nothing():
    assert list(changes("not a patch")) == []
