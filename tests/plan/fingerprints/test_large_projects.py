"""The work of a fingerprint is in proportion to the code, and false leads hide no file."""

import cProfile
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jinja2
import pytest

from pytest_reeval.plan.fingerprints.inputs import Inputs
from pytest_reeval.plan.named_files import NamedFiles
from pytest_reeval.sandbox.known_secrets import KnownSecrets

HERE = "from pathlib import Path\nHERE = Path(__file__).parent\n"


def lines(template, count):
    return "".join(template.format(n=n, m=n + 1) + "\n" for n in range(count))


def fingerprint(folder, source, cases=({},)):
    """Return the files that the cases of `eval` read, and how many calls it took to find them."""
    (folder / "code.py").write_text(HERE + source)
    function = runpy.run_path(str(folder / "code.py"))["eval"]
    project = SimpleNamespace(root=folder, files=NamedFiles())
    inputs = Inputs(project, KnownSecrets.among({}, ()), Path.read_bytes)
    with cProfile.Profile() as profile:
        for id, parameters in enumerate(cases):
            inputs.of_eval(SimpleNamespace(id=id, folder=folder), (function,), parameters)
    read = [{path.name for path in paths} for paths in project.files.opened.values()]
    return read, sum(entry.callcount for entry in profile.getstats())


def classes(n):
    one = "class C{n}:\n    p = '{n}'\n    def get(self, x): return open(self.p + self.get(x))"
    return lines(one, n) + "def use():\n" + lines("    C{n}().get('{n}')", n)


def doubling(step):
    return lambda n: f"def use():\n    x0 = 'ab'\n{lines(step, n // 2)}    open(x{n // 2})\n"


def shared_values(n):
    return "X0 = ['a']\n" + lines("X{m} = [X{n}, X{n}]", n) + f"def use(): return X{n}\n"


def constants(n):
    return "X0 = 1\n" + lines("X{m} = X{n} + 1", 10 * n) + f"def use(): return X{10 * n}\n"


SHAPES = {
    "classes with the same names": classes,
    "texts that double": doubling("    x{m} = x{n} + x{n}"),
    "lists that double": doubling("    x{m} = [x{n}, x{n}]; open(str(x{m}))"),
    "choices that double": doubling("    x{m} = x{n} if x0 else x{n}"),
    "values that are shared": shared_values,
    "a chain of constants": constants,
}
EVAL = "def eval(name):\n    use()\n    (HERE / f'{name}.txt').read_text()\n"


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_twice_the_code_is_no_more_than_twice_the_work(tmp_path, shape):
    (tmp_path / "a.txt").touch()
    size = 200 if shape is classes else 24

    _, small = fingerprint(tmp_path, shape(size) + EVAL)
    read, large = fingerprint(tmp_path, shape(2 * size) + EVAL)

    assert read == [{"a.txt"}]
    assert large < 2.2 * small


def test_a_case_does_not_search_the_shared_code_again(tmp_path):
    cases = [{"name": n} for n in range(50)]
    for n in range(50):
        (tmp_path / f"{n}.txt").touch()

    _, one = fingerprint(tmp_path, classes(30) + EVAL, cases[:1])
    read, many = fingerprint(tmp_path, classes(30) + EVAL, cases)

    assert read == [{f"{n}.txt"} for n in range(50)]
    assert many < 2 * one


def test_a_false_lead_that_ends_in_a_helper_does_not_hide_its_file(tmp_path):
    (tmp_path / "a.txt").touch()
    helper = "def path(name):\n    file = HERE / name\n    return file\n"

    for length in range(20, 32):
        lead = "    x0 = path('b.txt')\n" + lines("    x{m} = x{n}", length)
        source = f"{helper}def eval():\n{lead}    open(x{length})\n    open(path('a.txt'))"
        assert fingerprint(tmp_path, source)[0] == [{"a.txt"}]


def test_the_path_of_a_url_is_not_looked_for_all_over_the_disk(tmp_path):
    (tmp_path / "a.txt").touch()
    anywhere = "/{url}" * (len(tmp_path.parts) - 1)

    assert fingerprint(tmp_path, f"def eval(url): open(f'{anywhere}/a.txt')")[0] == [set()]


def test_files_are_found_beside_a_library_in_the_project(project):
    copy = project.root / "templating"
    shutil.copytree(Path(jinja2.__file__).parent, copy, ignore=lambda *_: ["__pycache__"])
    for n in range(300):
        project.write(f"tasks/{n}.md", "Go.")
    project.write(
        "helper.py", "def texts(folder): return [p.read_text() for p in folder.iterdir()]"
    )
    project.evals(
        HERE + "import helper, templating\n"
        "async def test_a(c):\n"
        "    if not c.n: open(templating.Environment().from_string('').render())\n"
        "    assert await c.send(helper.texts(HERE / 'tasks')[0])\n"
    )
    (before,) = project.run().cells

    project.write("tasks/299.md", "Stop.")

    assert project.run().cells[0]["fingerprint"]["eval"] != before["fingerprint"]["eval"]
