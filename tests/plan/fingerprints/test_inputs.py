"""Whatever an eval's code reaches is in its fingerprint, and is the same for the whole run."""

import json
import shutil
import textwrap

import pytest

SEND = "async def test_a(c):\n    assert await c.send(%s)\n"
SEAL = "async def test_a(c%s):\n    assert await c.seal(keep=['*'], files=%s)\n"
HERE = "from pathlib import Path\nHERE = Path(__file__).parent\n"
READ = HERE + "TEXT = (HERE / 'data.txt').read_text()\n"
DATA, HIDDEN = {"data.txt": "OLD"}, {"hidden/one/t": "OLD"}

# In each, OLD becomes NEW, and @ is its package's name.
INPUTS = {
    "constant": ("from @.p import P\n" + SEND % "P", {"p.py": "P = 'OLD'"}),
    "renamed": ("from .p import P as Q\n" + SEND % "Q", {"p.py": "P = 'OLD'"}),
    "star": ("from .p import *\n" + SEND % "P", {"p.py": "P = 'OLD'"}),
    "dotted": ("import @.p\n" + SEND % "@.p.f()", {"p.py": "def f(): return 'OLD'"}),
    "transitive": (
        "from .p import f\n" + SEND % "f()",
        {"p.py": "from . import q\ndef f(): return q.g()", "q.py": "def g(): return 'OLD'"},
    ),
    "lazy": (
        "async def test_a(c):\n    from .p import TEXT\n    assert await c.send(TEXT)",
        {"p.py": READ, **DATA},
    ),
    "data": ("from .p import TEXT\n" + SEND % "TEXT", {"p.py": READ, **DATA}),
    "parsed": (
        HERE + "import configparser as cp\ni = cp.ConfigParser()\ni.read([HERE / 'a.ini'])\n"
        "P = dict(i['a'])\n" + SEND % "P['b']",
        {"a.ini": "[a]\nb = OLD"},
    ),
    "variable": ("import os\nP = os.environ['WORD']\n" + SEND % "P", {}),
    "chain": (
        "".join(f"def f{n}(): return f{n + 1}\n" for n in range(600))
        + "f600 = 'OLD'\n"
        + SEND % "f0.__name__",
        {},
    ),
    "mutated": ("P = {}\nP.update(a='OLD')\n" + SEND % "P['a']", {}),
    "default": ("P = 'OLD'\nasync def test_a(c, p=P):\n    assert await c.send(p)", {}),
    "attribute": (
        "from .p import Base\nclass TestA(Base):\n"
        + textwrap.indent(SEND.replace("(c)", "(self, c)") % "self.P", "    "),
        {"p.py": "class Base:\n    P = 'OLD'"},
    ),
    "instance": (
        "from .p import task\n" + SEND % "task.prompt()",
        {"p.py": "class T:\n    def prompt(self): return 'OLD'\ntask = T()"},
    ),
    "factory": (
        "def make(p):\n" + textwrap.indent(SEND % "p", "    ") + "    return test_a\n"
        "test_a = make('OLD')",
        {},
    ),
    "fixture": (
        SEND.replace("(c)", "(c, p)") % "p",
        {
            "conftest.py": "import pytest\nfrom .p import P\n@pytest.fixture\ndef p(): return P",
            "p.py": "P = 'OLD'",
        },
    ),
    "opened": (HERE + SEND % "open(HERE / 'data.txt').read()", DATA),
    "template": (
        HERE
        + "import jinja2\nT = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE / 't'))\n"
        + SEND % "T.get_template('a').render()",
        {"t/a": "{% include 'more/b' %}", "t/more/b": "OLD"},
    ),
    "template_beside": (
        HERE
        + "import jinja2\nT = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE))\n"
        + SEND % "T.get_template('data.txt').render()",
        DATA,
    ),
    "template_package": (
        "from jinja2 import Environment as E, PackageLoader\n"
        + SEND % "E(loader=PackageLoader(__package__)).get_template('a').render()",
        {"templates/a": "OLD"},
    ),
    "method": (
        HERE + "import configparser\nasync def test_a(c):\n    i = configparser.ConfigParser()\n"
        "    i.read(HERE / 'a.ini')\n    assert await c.send(i['a']['b'])",
        {"a.ini": "[a]\nb = OLD"},
    ),
    "any_library": (
        HERE + "import fileinput as f\n" + SEND % "[*f.FileInput(HERE / 'data.txt')][0]",
        DATA,
    ),
    "globbed": (
        HERE + "import glob\n" + SEND % "[open(p).read() for p in glob.glob(f'{HERE}/*.txt')][0]",
        DATA,
    ),
    "resource": (
        "from importlib.resources import files\n"
        + SEND % "files('in_resource').joinpath('data.txt').read_text()",
        DATA,
    ),
    "package_data": (
        "import pkgutil\n" + SEND % "str(pkgutil.get_data(__name__, 'data.txt'))",
        DATA,
    ),
    "by_name": (
        "from importlib import import_module\n" + SEND % "import_module('.p', __package__).P",
        {"p.py": "from .q import P", "q.py": "P = 'OLD'"},
    ),
    "by_unknown_name": (
        "from importlib import import_module\n" + SEND % "import_module(f'@.p{c.n}').P",
        {"p1.py": "P = 'OLD'"},
    ),
    "rootpath": (
        "@pytest.fixture\ndef p(pytestconfig):\n"
        "    return (pytestconfig.rootpath / 'in_rootpath/data.txt').read_text()\n"
        + SEND.replace("(c)", "(c, p)")
        % "p",
        DATA,
    ),
    "script": (
        HERE
        + "import subprocess\n"
        + SEND % "subprocess.check_output(['sh', HERE / 's'], text=True)",
        {"s": "echo OLD"},
    ),
    "shell": (HERE + "import os\n" + SEND % "os.popen(f'cat {HERE}/data.txt').read()", DATA),
    "variable_in_body": ("import os\n" + SEND % "os.environ['WORD']", {}),
    "variable_by_helper": (
        "from os import getenv\ndef f(n): return getenv(n)\n" + SEND % "f('WORD')",
        {},
    ),
    "harness": (
        "from .p import agent\n@pytest.mark.reeval(harness=function_harness(agent))\n"
        + SEND % "'a'",
        {"p.py": "from .q import P\ndef agent(prompt, tools): return P", "q.py": "P = 'OLD'"},
    ),
    "hidden": (SEAL % ("", "directory('hidden')"), HIDDEN),
    "hidden_constant": ("F = {'t': file('hidden/one/t')}\n" + SEAL % ("", "F"), HIDDEN),
    "hidden_path": (HERE + SEAL % ("", "{'tests': HERE / 'hidden'}"), HIDDEN),
    "hidden_case": (
        "@pytest.mark.parametrize('n', ['one'])\n" + SEAL % (", n", "directory(f'hidden/{n}')"),
        HIDDEN,
    ),
    "hidden_unknown": (SEAL % ("", "directory('hidden/' + 'ONE'.lower())"), HIDDEN),
    "hidden_helper": (
        HERE + "def tests(name): return directory(HERE / name)\n" + SEAL % ("", "tests('hidden')"),
        HIDDEN,
    ),
    "hidden_fixture": (
        HERE
        + "@pytest.fixture\ndef f(): return HERE / 'hidden'\n"
        + SEAL % (", f", "directory(f)"),
        HIDDEN,
    ),
    "hidden_read": (
        HERE + SEAL % ("", "{p.name: p.read_text() for p in HERE.glob('hidden/*/*')}"),
        HIDDEN,
    ),
}
NO_INPUTS = {
    "unused": ("from .p import P\n" + SEND % "P", {"p.py": "P = 'a'  # OLD\nOTHER = 'OLD'"}),
    "clock": ("import time, uuid\nP = f'{time.time()} {uuid.uuid4()}'\n" + SEND % "P", {}),
    "made_up": ("from email import utils\nP = utils.make_msgid(domain='a')\n" + SEND % "P", {}),
    "in_sandbox": (
        HERE + SEND % "'a'" + "    if not c.n: await c.read(HERE / 'data.txt')",
        DATA,
    ),
    "unordered": ("P = ' '.join({'a', 'b', 'c', 'd', 'e'})\n" + SEND % "P", {}),
    "place": (HERE + "P = [str(HERE), HERE.parent, object()]\n" + SEND % "P[0]", {}),
    "key": ("import os\nP = os.environ['MY_API_KEY']\n" + SEND % "str(len(P))", {}),
    "output": (
        HERE
        + SEND % "str((HERE / 'data.txt').write_text(str(c.n)))"
        + "    assert (HERE / 'data.txt').read_text()",
        DATA,
    ),
    "key_in_body": ("import os\n" + SEND % "str(len(os.environ['MY_API_KEY']))", {}),
    "machine": ("import os\n" + SEND % "os.environ['RUNNER_NAME']", {}),
    "flag": (HERE + "import os\n" + SEND % "str(os.path.exists(HERE / 'data.txt'))", DATA),
    "log": (
        HERE + "import logging\n" + SEND % "str(logging.FileHandler(HERE / 'data.txt').close())",
        DATA,
    ),
    "redirected": (HERE + "import os\n" + SEND % "str(os.system(f'date > {HERE}/data.txt'))", DATA),
    "namesake": (
        "async def test_a(c):\n    turn = await c.send('data.txt')\n"
        "    assert not turn.changed('data.txt') and not re.search('data.txt', turn.text)\n"
        "    assert not await (await c.seal(keep=['*'])).read_file('data.txt')",
        DATA,
    ),
    "other_test": (
        "class TestA:\n    def test_b(self): 'OLD'\n"
        + textwrap.indent(SEND.replace("(c)", "(self, c)") % "'a'", "    "),
        {},
    ),
    "other_case": (INPUTS["hidden_case"][0], {"hidden/one/t": "a", "hidden/two/t": "OLD"}),
}


def test_a_fingerprint_changes_with_an_input_and_with_nothing_else(project, tmp_path, monkeypatch):
    def fingerprints(word):
        monkeypatch.setenv("WORD", word)
        monkeypatch.setenv("RUNNER_NAME", word)
        monkeypatch.setenv("MY_API_KEY", f"Zq8Lw2Xv7Tb1Ky6Hs3{word}")
        for name, (source, files) in (INPUTS | NO_INPUTS).items():
            package = f"in_{name}"
            source = source.replace("@.", f"{package}.").replace("OLD", word)
            project.evals(source, f"{package}/test_e.py")
            for path, text in {"__init__.py": "", **files}.items():
                project.write(f"{package}/{path}", text.replace("OLD", word))
        result = project.run(project.root, "-m", "reeval", "--reeval-allow-unsandboxed")
        assert (result.code, result.record["fingerprintVersion"]) == (0, 2)
        cases = result.record["evals"]
        return {e["id"][3:].partition("/")[0]: e["cells"][0]["fingerprint"] for e in cases}

    project.write("pytest.ini", "")
    before = fingerprints("OLD")
    project.root = shutil.copytree(
        project.root, tmp_path / "a/b", ignore=lambda *_: ["__pycache__"]
    )
    after = fingerprints("NEWER")

    changed = {
        name: [p for p in parts if parts[p] != after[name][p]] for name, parts in before.items()
    }
    expected = {name: ["eval"] for name in INPUTS} | {name: [] for name in NO_INPUTS}
    assert changed == expected | {"harness": ["harness"]}


def test_a_file_that_is_saved_after_its_import_changes_no_fingerprint(project):
    project.write("helper.py", "def prompt(): return 'OLD'")
    project.evals("from helper import prompt\n" + SEND % "prompt() + 'OLD'")
    (before,) = project.run().cells
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(config):
            for path in (config.rootpath / "helper.py", config.rootpath / "test_e.py"):
                path.write_text(path.read_text().replace("OLD", "NEW"))
        """,
    )

    assert project.run().cells[0]["fingerprint"] == before["fingerprint"]


SWITCHING = """
import os

@pytest.mark.reeval(runs=4)
async def test_a(c):
    os.system("echo new > hidden/t; touch hidden/more")
    await c.send("Go.")
    sealed = await c.seal(keep=["*"], files={"tests": directory("hidden")})
    assert (await sealed.exec("cat tests/*; ls tests")).stdout.split() == ["old", "t"]
"""


@pytest.mark.parametrize("args", [(), ("-n2",)])
def test_hidden_tests_are_read_before_the_first_attempt(project, args):
    project.write("hidden/t", "old\n")
    project.evals(SWITCHING)

    assert project.run(*args).outcomes == {"passed": 4}


def test_hidden_tests_outlast_the_cache_unless_they_changed_too(project):
    project.write("hidden/t", "old\n")
    project.evals(
        SWITCHING.replace("echo new > hidden/t; touch hidden/more", "rm -r .reeval/cache")
    )
    assert project.run("--reeval-runs=1").outcomes == {"passed": 1}

    project.evals(SWITCHING.replace("touch hidden/more", "rm -r .reeval/cache"))
    assert project.run("--reeval-runs=1").attempt["error"]["code"] == "INPUT_CHANGED"


def test_hidden_tests_that_the_eval_writes_are_read_each_time(project):
    project.write("made", "stale")
    project.evals(
        HERE
        + textwrap.dedent("""
        @pytest.mark.reeval(runs=2)
        async def test_a(c):
            (HERE / "made").write_text(str(c.n))
            assert await (await c.seal(keep=["*"], files=file("made"))).has_file("made", str(c.n))
        """)
    )

    assert project.run("--reeval-concurrency=1").outcomes == {"passed": 2}


STOPPING = """
import os
from prompts import PROMPT

@pytest.mark.reeval(runs=2)
async def test_a(c):
    await c.send(PROMPT)
    if c.n == 2 and os.path.exists("stop"):
        raise KeyboardInterrupt
    assert await c.seal(keep=["*"], files=directory("hidden"))
"""
SOURCES = {"prompts.py": "PROMPT = 'Go.'", "hidden/t": "'a'"}


@pytest.fixture
def interrupted(project):
    for path, text in {**SOURCES, "stop": ""}.items():
        project.write(path, text)
    project.evals(STOPPING)
    assert project.run("--reeval-concurrency=1").record["status"] == "interrupted"
    (project.root / "stop").unlink()


@pytest.mark.usefixtures("interrupted")
def test_a_resume_notices_another_prompt_or_hidden_test(project):
    for path, text in SOURCES.items():
        project.write(path, text + " 'more'")
        assert "test_e.py::test_a has changed" in project.resume().out
        project.write(path, text)

    assert project.resume().outcomes == {"passed": 2}


@pytest.mark.usefixtures("interrupted")
def test_a_record_of_version_1_is_checked_by_that_version_and_keeps_it(project):
    (path,) = project.records()
    record = json.loads(path.read_bytes())
    del record["fingerprintVersion"]
    # As release 0.2.0 recorded this eval.
    record["evals"][0]["cells"][0]["fingerprint"]["eval"] = "fb322133722b"
    path.write_text(json.dumps(record))

    project.evals(STOPPING.replace("send(PROMPT)", "send('Other.')"))
    assert project.resume().code == 2
    project.evals(STOPPING)
    result = project.resume()

    assert (result.code, result.record["fingerprintVersion"]) == (0, 1)
    assert result.cells[0]["fingerprint"]["eval"] == "fb322133722b"


def test_an_attempt_whose_own_file_changes_is_not_scored(project):
    project.write("expected.txt", "Hello")
    project.evals("""
        import os

        async def test_a(c):
            os.system("echo Other > expected.txt")
            await c.send("Go.")
            assert await c.has_file("greet.txt", open("expected.txt").read())
    """)

    assert project.run().attempt["error"]["code"] == "INPUT_CHANGED"


def test_an_attempt_whose_template_changes_is_not_scored(project):
    project.write("t/a", "Go.")
    project.evals("""
        import jinja2, os
        T = jinja2.Environment(loader=jinja2.FileSystemLoader("t"))

        async def test_a(c):
            os.system("echo Other > t/a")
            await c.send(T.get_template("a").render())
    """)

    assert project.run().attempt["error"]["code"] == "INPUT_CHANGED"
