import json


def test_list_has_python_evals_and_never_succeeds_with_nothing(project, reeval):
    project.evals("@pytest.mark.reeval(runs=3)\nasync def test_a(c): pass\ndef test_b(): pass")
    project.write("empty/README.md", "")

    (found,) = json.loads(reeval("list", "--json").stdout)["data"]["evals"]
    nothing = reeval("list", "empty")

    assert (found["file"], found["name"], found["attempts"]) == ("test_e.py", "test_a", 3)
    assert nothing.returncode == 2
    assert "in empty" in nothing.stderr
