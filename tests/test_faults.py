"""One run of 300 attempts in containers, broken in every way and resumed until it is whole.

A seed fixes each attempt's true result and its fault, so that every verdict can be checked.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.scripted.exchange import Response
from pytest_reeval.testing.scripted.model import _Fault

from .engines import IMAGE
from .support import wait_until

CASES, RUNS = 100, 3

LASTING = {
    "agent killed": ("SANDBOX_FAILED", "the sandbox died"),
    "agent cut": ("PROVIDER_FAILED", "broke off its reply"),
    "agent limited": ("PROVIDER_FAILED", "HTTP 429"),
    "agent stalled": ("PROVIDER_FAILED", "had sent nothing"),
    "judge killed": ("SANDBOX_FAILED", "the sandbox died"),
    "judge confused": ("JUDGE_FAILED", "Ask me later"),
}
"""Whose request each fault strikes at, and the infra error that it lasts until."""

PASSING = ["agent cut once", "agent limited once", "judge cut once", "judge confused once"]

AGENT = r"""
body='{"model": "claude-sonnet-4-5", "max_tokens": 99, "stream": true, "messages":
    [{"role": "user", "content": "'"$(cat) in container $(cat /etc/hostname)"'"}]}'
for try in 1 2; do
    curl -sfN "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" \
        -d "$body" >reply && break
done
sed -n 's/.*"text": "\([a-z]*\)".*/\1/p' reply | tr -d '\n' >answer
"""
"""Like some real agents, it exits 0 whatever became of its requests."""

EVALS = """
SHORT = [pytest.mark.reeval(timeout="20s")]
CASES = [pytest.param(n, id=f"case{{n}}", marks=SHORT * (n in {stalled})) for n in range({cases})]

@pytest.mark.reeval(runs={runs}, environment=Environment("frozen", setup=["touch ready"]))
@pytest.mark.parametrize("case", CASES)
async def test_e(c, case):
    name = f"{{case}}-{{c.n}}"
    await c.send(f"attempt {{name}}")
    with c.soft():
        assert await c.has_file("answer", "right")
        assert await c.judge(f"Is attempt {{name}} well done?")
        assert not await c.exec("test ! -e ready")
"""

TELL_OF_THREADS = """
import atexit, threading

@atexit.register
def tell():
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(30)
    with open("threads", "a") as file:
        print([thread.name for thread in threading.enumerate()], file=file)
"""


@dataclass
class Fate:
    is_right: bool
    is_liked: bool
    fault: str | None = None
    container: str | None = None
    nonsense: str | None = None

    @property
    def checks(self):
        return ["pass" if held else "fail" for held in (self.is_right, self.is_liked, True)]


def draw_fates(seed):
    chance = random.Random(seed)
    names = [f"{case}-{n}" for n in range(1, RUNS + 1) for case in range(CASES)]
    fates = {name: Fate(chance.random() < 0.7, chance.random() < 0.8) for name in names}
    quick = [fault for fault in (*LASTING, *PASSING) if fault != "agent stalled"] * 7
    for name, fault in zip(chance.sample(names, len(quick)), quick, strict=True):
        fates[name].fault = fault
    # Late, where no signal cuts the wait short and other attempts fill it.
    for name in chance.sample(names[-70:-50], 3):
        fates[name].fault = "agent stalled"
    return fates


class Provider(ScriptedModel):
    """The agent's model and the judge, which answer each attempt as it is fated."""

    def __init__(self, fates, engine):
        super().__init__()
        self.fates, self.engine = fates, engine
        self.asked = []
        self.struck = Counter()
        self._met = set()

    def _admit(self, request):
        name, fate = self._whose(request)
        who = "judge" if request.schema else "agent"
        if who == "agent":
            fate.container = re.search(r"container (\w+)", request.text)[1]
            self.asked.append(name)
        is_a_retry = (who, fate.container) in self._met
        self._met.add((who, fate.container))
        fate.nonsense = None
        if not (fate.fault or "").startswith(who) or (is_a_retry and fate.fault in PASSING):
            return None
        self.struck[fate.fault] += 1
        match fate.fault.split()[1]:
            case "killed":
                kill(self.engine, fate.container)
            case "stalled":
                self._closing.wait()
            case "cut":
                return _Fault(None, after=0, times=1)
            case "limited":
                return _Fault(429, after=0, times=1)
            case "confused":
                fate.nonsense = "Ask me later."
        return None

    def _respond(self, request):
        _, fate = self._whose(request)
        if not request.schema:
            return Response(text="right" if fate.is_right else "wrong")
        verdict = json.dumps({"reason": "Fated.", "score": int(fate.is_liked)})
        return Response(text=fate.nonsense or verdict)

    def _whose(self, request):
        name = re.search(r"attempt (\d+-\d+)", request.text)[1]
        return name, self.fates[name]


def kill(engine, container):
    with suppress(OSError), engine.client() as client:
        client.kill(container)
        return True
    return False


def kill_the_newest_container(engine):
    """It may be at any point of its start."""
    with engine.client() as client:
        wait_until(lambda: any(kill(engine, it["Id"]) for it in client.containers()))


def crash_the_engine(engine):
    engine.kill()
    engine.start()


def restart_the_engine(engine):
    engine.stop()
    engine.start()


SESSIONS = [
    ("-n0", {12: kill_the_newest_container, 24: kill_the_newest_container}, signal.SIGKILL),
    ("-n2", {}, signal.SIGKILL),
    ("-n0", {}, signal.SIGINT),
    ("-n2", {12: kill_the_newest_container}, signal.SIGTERM),
    ("-n0", {}, signal.SIGTERM),
    ("-n2", {}, signal.SIGINT),
    ("-n0", {12: crash_the_engine}, None),
    ("-n2", {3: restart_the_engine}, None),
]
"""For each pytest in turn: what happens after how many of its agents' requests, and its end."""

REQUESTS_BEFORE_A_SIGNAL = 30


class Ordeal:
    def __init__(self, project, provider, temporary):
        self.root, self.project, self.provider = project.root, project, provider
        self.variables = os.environ | {"TMPDIR": str(temporary)}
        self.verdicts = {}
        self.errors = {}

    def run(self, workers, blows, ending):
        """One pytest, and all that must hold after it."""
        asked, junit = self.provider.asked, self.root / "junit.xml"
        asked.clear()
        junit.unlink(missing_ok=True)
        resume = ["--reeval-resume"] if self.project.records() else []
        command = [sys.executable, "-m", "pytest", workers, f"--junitxml={junit}", *resume]
        with (
            (self.root / "out").open("w") as out,
            subprocess.Popen(
                [*command, "-q", "--tb=line", "--reeval-concurrency=8"],
                env=self.variables,
                stdout=out,
                stderr=out,
                process_group=0,
            ) as process,
        ):
            try:
                for count, blow in blows.items():
                    self._wait_for(count, process)
                    blow(self.provider.engine)
                if ending:
                    self._wait_for(REQUESTS_BEFORE_A_SIGNAL, process)
                    (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
                code = process.wait(timeout=600)
            finally:
                process.kill()
        said = (self.root / "out").read_text()
        assert not re.search("Traceback|INTERNALERROR", said), said
        assert not self.verdicts.keys() & set(asked), "an attempt with a verdict was made again"
        self._check_attempts(blows)
        assert code == {None: 1, signal.SIGKILL: -9}.get(ending, 128 + (ending or 0)), said
        if ending != signal.SIGKILL:
            self._check_reports(ElementTree.parse(junit), is_whole=not ending)

    def _wait_for(self, count, process):
        wait_until(lambda: len(self.provider.asked) >= count or process.poll() is not None)
        assert process.poll() is None, (self.root / "out").read_text()

    def _check_attempts(self, blows):
        files = self.root.glob(".reeval/runs/**/attempt.json")
        attempts = {name_of(each): each for each in (json.loads(f.read_bytes()) for f in files)}
        lost = [name for name, verdict in self.verdicts.items() if attempts.get(name) != verdict]
        assert lost == []
        for name, attempt in attempts.items():
            fate, error = self.provider.fates[name], attempt["error"]
            if attempt["outcome"] in ("pass", "fail"):
                assert fate.fault not in LASTING, f"{fate.fault}, yet it was scored: {attempt}"
                assert [check["status"] for check in attempt["checks"]] == fate.checks, attempt
                assert attempt["outcome"] == ("fail" if "fail" in fate.checks else "pass"), attempt
                self.verdicts[name] = attempt
            elif error and attempt != self.errors.get(name):
                self.errors[name] = attempt
                code, words = LASTING.get(fate.fault, (None, ""))
                if error["code"] == code and words in error["message"]:
                    self.provider.struck[f"{fate.fault}, and it was told"] += 1
                    fate.fault = None
                else:
                    assert (error["code"], bool(blows)) == ("SANDBOX_FAILED", True), attempt
                    self.provider.struck.update(blow.__name__ for blow in blows.values())

    def _check_reports(self, junit, *, is_whole):
        (path,) = self.project.records()
        record = json.loads(path.read_bytes())
        attempts = [attempt for each in record["evals"] for attempt in each["attempts"]]
        assert len({attempt["id"] for attempt in attempts}) == len(attempts)
        scored = {name_of(a): a for a in attempts if a["outcome"] in ("pass", "fail")}
        assert scored == self.verdicts

        outcomes = Counter(attempt["outcome"] for attempt in attempts)
        summary = [record["summary"][key] for key in ("pass", "fail", "infraError", "skipped")]
        assert summary == [outcomes[key] for key in ("pass", "fail", "infra_error", "skipped")]
        for each in record["evals"]:
            results = [a["outcome"] == "pass" for a in each["attempts"] if name_of(a) in scored]
            rate = sum(results) / len(results) if results else None
            assert each["cells"][0]["passRate"] == rate

        tags = {"pass": (), "fail": ("failure",), "infra_error": ("error",)}
        recorded = Counter((a["id"].partition("::")[2], tags.get(a["outcome"])) for a in attempts)
        reported = Counter(
            (case.get("name"), tuple(part.tag for part in case))
            for case in junit.iter("testcase")
            if case.get("name")
        )
        assert reported == recorded if is_whole else reported <= recorded
        assert record["status"] == ("complete" if is_whole else "interrupted")
        assert len(attempts) == CASES * RUNS or not is_whole


def name_of(attempt):
    case = re.search(r"case(\d+)", attempt["id"])[1]
    return f"{case}-{attempt['n']}"


def processes_with(variable):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable.encode() in (folder / "environ").read_bytes().split(b"\0"):
                found.append((folder / "cmdline").read_bytes())
    return found


def test_no_attempt_is_scored_wrongly_lost_or_counted_twice(
    project, unix_engine, docker_engine, monkeypatch, tmp_path
):
    fates = draw_fates(int(os.environ.get("REEVAL_TEST_SEED", "0")))
    planned = Counter(f"{f.fault}, and it was told" for f in fates.values() if f.fault in LASTING)
    stalled = [int(name.split("-")[0]) for name, f in fates.items() if f.fault == "agent stalled"]
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test-Zq81mVx04LpT7hRw")
    with Provider(fates, unix_engine) as provider:
        model = {"model": "anthropic/claude-sonnet-4-5", "base_url": provider.url}
        config = {
            "harness": {"kind": "command", "command": AGENT, **model},
            "judge": model,
            "sandbox": {"kind": "docker", "image": IMAGE, "host": unix_engine.address},
            "budget": {"attempts": CASES * RUNS},
        }
        project.config(json.dumps(config))
        project.evals(EVALS.format(cases=CASES, runs=RUNS, stalled=stalled))
        project.write("conftest.py", TELL_OF_THREADS)
        ordeal = Ordeal(project, provider, temporary=tmp_path)
        for session in SESSIONS:
            ordeal.run(*session)
        for _ in range(3):
            if len(ordeal.verdicts) < len(fates):
                ordeal.run("-n0", {}, None)

    blows = [blow.__name__ for _, by_count, _ in SESSIONS for blow in by_count.values()]
    assert ordeal.verdicts.keys() == fates.keys()
    assert provider.struck >= planned + Counter({*PASSING, *blows})
    wait_until(lambda: not processes_with(f"TMPDIR={tmp_path}"))
    assert unix_engine.leftovers() == []
    assert [*tmp_path.iterdir(), *project.root.glob(".reeval/runs/**/.*")] == []
    assert set((project.root / "threads").read_text().splitlines()) == {"['MainThread']"}
