"""`reeval mcp`, through the SDK's own client."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from pytest_reeval.analysis import tools
from pytest_reeval.analysis.server import build_server

A = "test_e.py::a"
REEVAL = str(Path(sys.executable).with_name("reeval"))


def lines(*events):
    return "".join(f"{json.dumps(event)}\n" for event in events).encode()


@pytest.fixture
def call(root):
    """Gives the tool's answer, or the text of its error."""

    async def call(tool, **arguments):
        async with Client(build_server(root, root / "evals/.history")) as client:
            result = await client.call_tool(tool, arguments)
        (content,) = result.content
        return content.text if result.is_error else json.loads(content.text)

    return call


async def pages(call, tool, **arguments):
    found = [await call(tool, **arguments)]
    while found[-1]["next"]:
        found.append(await call(tool, **arguments, offset=found[-1]["next"]))
    return found


async def test_an_agent_finds_why_an_eval_failed_over_stdio(project):
    project.evals("""
        async def test_greets(c):
            await c.send("Say ahoy.")
            assert await c.has_file("greet.txt", "Ahoy"), "says ahoy"
    """)
    config = ["--config", str(project.root / "reeval.yaml")]
    server = StdioServerParameters(
        command=REEVAL, args=["mcp", *config], cwd=project.root.parent, env=dict(os.environ)
    )

    async with Client(server) as client:

        async def ask(tool, **arguments):
            return json.loads((await client.call_tool(tool, arguments)).content[0].text)

        listed = (await client.list_tools()).tools
        assert (await ask("history"))["runs"] == []
        ran = project.run()
        (failure,) = (await ask("failures"))["failures"]
        where = {key: failure[key] for key in ("eval", "cell", "n")}
        transcript = await ask("transcript", **where)
        diff = await ask("read_file", **where, name="diff.patch")
        summary = await ask("summary")

    assert [tool.name for tool in listed] == [tool.__name__ for tool in tools.TOOLS]
    assert all(tool.annotations.read_only_hint and tool.description for tool in listed)
    assert failure["failed_checks"] == ["says ahoy"]
    assert transcript["run"] == ran.record["runId"]
    assert transcript["events"][0]["text"] == "Say ahoy."
    assert "diff.patch" in transcript["files"]
    assert "+Hello" in diff["text"]
    assert "failed: says ahoy" in summary["text"]


async def test_history_and_the_last_pass(call, save, case):
    good = save(case("a", ".."), case("b", "."))
    save(case("a", "F."))
    last = save(case("b", "E"), case("a", ".F"))

    history = await call("history", eval="::a", limit=2)
    (failure,) = (await call("failures", eval="::a"))["failures"]

    assert history["runs"][0]["run"] == last
    assert [[run["outcome"] for run in each["runs"]] for each in history["evals"]] == [["fail"] * 2]
    assert (failure["n"], failure["error"], failure["last_pass"]) == (2, "greets\nevidence", good)
    assert (await call("failures"))["total"] == 2
    assert (await call("failures", run=good))["failures"] == []


async def test_pages_hold_every_event_once(call, save, case):
    events = [{"type": "tool", "i": i, "output": "x" * 9000 * (i < 60)} for i in range(500)]
    save(case("a", "F"), files={"transcript.jsonl": lines(*events)})

    found = await pages(call, "transcript", eval=A)

    assert [event["i"] for page in found for event in page["events"]] == list(range(500))
    assert max(len(page["events"]) for page in found) == 200
    assert max(len(json.dumps(page)) for page in found) < 1.1 * tools.MAX_PAGE_LENGTH
    assert "7,000 characters left out" in found[0]["events"][0]["output"]


async def test_files_and_failures_are_paged(call, save, case):
    text = "é" * (tools.MAX_PAGE_LENGTH + 5)
    save(case("a", "F" * 300), files={"checks/1.log": text.encode()})

    file = await pages(call, "read_file", eval=A, name="checks/1.log")
    failures = await pages(call, "failures")

    assert (len(file), "".join(page["text"] for page in file)) == (2, text)
    assert len(failures) > 1
    assert [each["n"] for page in failures for each in page["failures"]] == list(range(1, 301))


async def test_damage_is_passed_over(call, save, case, store):
    odd = b"not json\n" + lines({"text": "\ud800"})
    save(case("a", "F"), files={"transcript.jsonl": odd})
    (store.home / "runs/broken.json").write_text("{")

    answer = await call("transcript", eval=A)

    assert answer["events"] == [{"text": "?"}]
    assert "broken.json" in answer["warnings"][0]


async def test_a_query_reads_and_is_bounded(call, save, case):
    save(case("a", "F" * 40))

    assert (await call("query", sql="SELECT failed FROM runs"))["rows"] == [[40]]
    assert (await call("query", sql="failures", run="latest", limit=39))["truncated"]
    wide = await call("query", sql="SELECT hex(zeroblob(50000)) FROM attempts")
    assert wide["truncated"]
    assert len(json.dumps(wide)) < 1.1 * tools.MAX_PAGE_LENGTH
    assert "CREATE VIEW flaky" in (await call("query_schema"))["schema"]


@pytest.mark.parametrize(
    ("tool", "arguments", "said"),
    [
        ("query", {"sql": "DELETE FROM runs"}, "it does more than read"),
        ("summary", {"run": "nope"}, 'no run matches "nope"'),
        ("transcript", {"eval": "test_e.py::aa"}, f'Did you mean "{A}"?'),
        ("transcript", {"eval": A, "cell": "x"}, "Choose from: fake/-/fake"),
        ("transcript", {"eval": A, "n": 7}, 'no attempt "7". Choose from: 1'),
        ("transcript", {"eval": A, "offset": -1}, "greater than or equal to 0"),
        ("read_file", {"eval": A, "name": "../../../../../../reeval.yaml"}, "no text file"),
    ],
)
async def test_a_mistake_is_told_with_its_fix(call, save, case, tool, arguments, said):
    save(case("a", "F"))

    assert said in await call(tool, **arguments)
    assert (await call("query", sql="SELECT count(*) FROM runs"))["rows"] == [[1]]


def test_without_the_sdk_it_names_the_extra(root):
    program = (
        "import sys; sys.modules['mcp'] = None\n"
        "from pytest_reeval.cli.main import main; sys.exit(main(['mcp']))"
    )

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith('pip install "mcp>=2.4"\n')
