"""Whatever an attempt sets going beside others, what it says is in that attempt's report alone."""

import json
import re

EVALS = """
import logging, os, subprocess, sys, threading, time, warnings

everyone = asyncio.Barrier(3)

def say(way, name):
    print(f"{way} of {name} ")
    logging.warning("%s-log of %s", way, name)

def tick(name, stop):
    for n in range(1000):
        print(f"tick{n} of {name}")
        if stop.wait(0.002):
            break
    print(f"ticks of {name}: {n + 1}")

@pytest.fixture
def ticking(c, name):
    subprocess.run(["echo", "fixture of", name])
    stop = threading.Event()
    (thread := threading.Thread(target=tick, args=(name, stop))).start()
    yield
    stop.set()
    thread.join()

@pytest.mark.parametrize("name", "abc")
async def test_e(c, name, ticking):
    await everyone.wait()
    subprocess.run(["echo", "run of", name])
    assert os.system(f"echo system of {name} >&2; exit 3") == 3 << 8
    child = await asyncio.create_subprocess_exec("echo", "child of", name)
    await child.wait()
    await asyncio.to_thread(subprocess.run, ["printf", f"unfinished of {name} "])
    await asyncio.get_running_loop().run_in_executor(None, say, "pool", name)
    warnings.warn("the same for all")
    await everyone.wait()
    if name == "a":
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
        await asyncio.sleep(0.3)

    assert name
"""

LISTENER = """
import json
told = {}

def pytest_runtest_logreport(report):
    told[report.nodeid] = "".join(text for _, text in report.sections)

warned = []

def pytest_warning_recorded(warning_message, nodeid):
    warned.append([nodeid.partition("[")[2][0], warning_message.category.__name__])

def pytest_unconfigure():
    with open("heard.json", "w") as file:
        json.dump([told, warned], file)
"""


def test_children_threads_and_warnings(project):
    project.write("conftest.py", LISTENER)
    project.evals(EVALS)

    result = project.run("--reeval-concurrency=3", "--disable-warnings")

    told, warned = json.loads((project.root / "heard.json").read_text())
    assert result.outcomes["passed"] == 3
    assert not re.search(r" of [abc]\b", result.out)
    for name in "abc":
        text = told[f"test_e.py::test_e[{name}-fake-run1]"]
        ticks = int(re.search(r"ticks of \w: (\d+)", text)[1])
        ways = ["fixture", "run", "system", "child", "unfinished", "pool", "pool-log", "ticks"]
        ways += [f"tick{n}" for n in range(ticks)]
        assert sorted(re.findall(r"(\S+) of (\w)", text)) == sorted((way, name) for way in ways)
    assert sorted(warned) == [
        ["a", "PytestUnhandledThreadExceptionWarning"],
        *([name, "UserWarning"] for name in "abc"),
    ]


def test_an_eval_that_catches_warnings_runs_alone_and_nothing_stays_patched(project):
    project.evals("""
        import os, subprocess, sys, threading, warnings

        def patchable():
            return os.system, subprocess.Popen.__init__, threading.Thread.start, vars(sys.stdout)

        before = repr(patchable())

        @pytest.mark.reeval(runs=2)
        async def test_e(c):
            with pytest.warns(match=f"run {c.n}") as caught:
                await c.exec("true")
                warnings.warn(f"run {c.n}")
            assert len(caught) == 1

        def test_ordinary():
            assert repr(patchable()) == before
    """)

    result = project.run("--reeval-concurrency=2")

    assert result.outcomes == {"passed": 3}
    assert "ran alone, as warns() may patch the process" in result.record["notes"][0]
