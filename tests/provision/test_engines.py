"""Runs over several engines, some of which are lost."""

import json
import threading
from collections import Counter
from typing import ClassVar

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.provision import engines
from pytest_reeval.provision.prepare import prepare
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.spec.environment import Environment

CONFTEST = """
import asyncio, pathlib
import pytest
from pytest_reeval.provision import engines
from pytest_reeval.sandbox.docker import engine, health

health.PING_INTERVAL_SECONDS = 0.2

@pytest.fixture
def cue():
    async def cue(name):
        pathlib.Path(f"{name}.cue").touch()
        while not pathlib.Path(f"{name}.done").exists():
            await asyncio.sleep(0.02)
    return cue
"""


@pytest.fixture
def use(project):
    """Sets the project's engines, and `settings` in its conftest."""

    def use(*hosts, image="reeval-test-plain", settings=""):
        sandbox = {"kind": "docker", "image": image, "host": hosts}
        project.config(json.dumps({"sandbox": sandbox, "harness": {"kind": "fake"}}))
        project.write("conftest.py", f"{CONFTEST}\n{settings}")

    return use


@pytest.fixture
def on_cue(project):
    """`on_cue(kill=action)` does that here, once, when an eval awaits `cue("kill")`."""
    actions, over = {}, threading.Event()

    def attend():
        while not over.wait(0.02):
            for name in list(actions):
                if (project.root / f"{name}.cue").exists():
                    actions.pop(name)()
                    (project.root / f"{name}.done").touch()

    thread = threading.Thread(target=attend)
    thread.start()
    yield actions.update
    over.set()
    thread.join()


def story(result):
    return [(attempt["outcome"], attempt.get("engine")) for attempt in result.attempts]


def test_workers_give_each_arm_the_same_engines(project, use, unix_engine, tcp_engine):
    use(unix_engine.address, tcp_engine.address)
    project.evals("""
        base = Environment("base", setup=["cat /proc/sys/kernel/random/uuid > made"])

        @pytest.mark.reeval(runs=2)
        @pytest.mark.compare(baseline=base, variants=[Layer("more", files={"more": ""})])
        async def test_compare(c):
            await c.send("go")
            sealed = await c.seal(keep=["*"])
            assert await sealed.read_file("made") == await c.read_file("made"), "one snapshot"

        @pytest.mark.parametrize("case", "ab")
        async def test_once(c, case):
            assert await c.exec("true")
    """)

    result = project.run("-n2")

    first, second = ("pass", unix_engine.address), ("pass", tcp_engine.address)
    assert story(result) == [first, first, second, second, second, first]
    assert [attempt["n"] for attempt in result.attempts] == [1, 1, 2, 2, 1, 1]
    assert unix_engine.leftovers() == tcp_engine.leftovers() == []


def test_a_lost_engine_and_then_a_resume_on_others(project, use, on_cue, unix_engine, tcp_engine):
    use(unix_engine.address, tcp_engine.address)
    on_cue(kill=tcp_engine.kill)
    project.evals("""
        second_has_started = asyncio.Event()

        @pytest.mark.reeval(runs=6, environment=Environment("e", setup=["touch ready"]))
        async def test_e(c, cue):
            if c.n == 2:
                await cue("kill")
                second_has_started.set()
            if c.n == 1:
                await second_has_started.wait()
            assert await c.exec("test -e ready")
    """)

    cut = project.run("--reeval-concurrency=2", "-W", "error")

    passed = ("pass", unix_engine.address)
    assert (cut.code, story(cut)) == (
        3,
        [passed, ("infra_error", tcp_engine.address), *[passed] * 4],
    )
    assert cut.out.count("Attempts go to the other engines") == 1

    tcp_engine.start()
    use(tcp_engine.address)
    resumed = project.run("--reeval-resume")

    assert resumed.code == 0
    (record,) = (json.loads(path.read_bytes()) for path in project.records())
    assert (record["status"], record["summary"]["pass"]) == ("complete", 6)
    assert unix_engine.leftovers() == tcp_engine.leftovers() == []


def test_an_engine_that_is_down_at_first_is_used_once_it_is_up(
    project, use, on_cue, unix_engine, tcp_engine
):
    use(tcp_engine.address, unix_engine.address)
    tcp_engine.kill()
    on_cue(start=tcp_engine.start)
    project.evals("""
        from pytest_reeval.common.errors import ReevalError

        @pytest.mark.reeval(runs=3, environment=Environment("e", setup=["touch ready"]))
        async def test_e(c, cue):
            await cue("start")
            while True:
                try:
                    await c.cell.sandbox.per_engine()[c.cell.sandbox.host[0]].reach()
                    break
                except ReevalError:
                    await asyncio.sleep(0.05)
            assert await c.exec("test -e ready")
    """)

    result = project.run("--reeval-concurrency=1")

    assert f"Docker is not running at {tcp_engine.address}" in result.out
    assert story(result) == [
        ("pass", each.address) for each in (unix_engine, unix_engine, tcp_engine)
    ]


def test_attempts_wait_for_the_only_engine_to_restart(project, use, on_cue, unix_engine):
    use(unix_engine.address, settings="engines.RESTART_WAIT_SECONDS = 200")
    restart = threading.Timer(1, unix_engine.start)
    on_cue(stop=lambda: (unix_engine.stop(), restart.start()))
    project.evals("""
        @pytest.mark.reeval(runs=3, environment=Environment("e", setup=["touch ready"]))
        async def test_e(c, cue):
            await cue("stop")
            assert await c.exec("test -e ready")
    """)

    result = project.run("--reeval-concurrency=1", "-W", "error")

    restart.join()
    assert story(result) == [("infra_error", None), ("pass", None), ("pass", None)]
    assert unix_engine.leftovers() == []


def test_a_silent_engine_is_given_up(project, use, on_cue, unix_engine, tcp_engine):
    settings = "engine.PING_TIMEOUT_SECONDS = health.LOST_AFTER_SECONDS = 5"
    use(unix_engine.address, tcp_engine.address, settings=settings)
    on_cue(silence=tcp_engine.silence)
    project.evals("""
        @pytest.mark.reeval(runs=4, timeout=4)
        async def test_e(c, cue):
            if c.n == 2:
                await cue("silence")
            assert await c.exec("true")
    """)

    result = project.run("--reeval-concurrency=1")

    passed = ("pass", unix_engine.address)
    assert story(result) == [passed, ("infra_error", tcp_engine.address), passed, passed]
    assert f"{tcp_engine.address} has stopped answering" in result.attempts[1]["error"]["message"]


def test_a_pause_of_the_engine_is_no_timeout_of_the_eval(project, use, on_cue, unix_engine):
    use(unix_engine.address)
    wake = threading.Timer(4, unix_engine.start)
    on_cue(pause=lambda: (unix_engine.silence(), wake.start()))
    project.evals("""
        both_have_started = asyncio.Barrier(2)

        @pytest.mark.reeval(timeout=3)
        async def test_eval(c, cue):
            await both_have_started.wait()
            await cue("pause")
            assert await c.exec("true")

        async def test_command(c, cue):
            await both_have_started.wait()
            await cue("pause")
            assert await c.exec("true", timeout=2)
    """)

    result = project.run("--reeval-concurrency=2")

    wake.join()
    assert [outcome for outcome, _ in story(result)] == ["pass", "infra_error"]


@pytest.fixture
def own_images(unix_engine, tcp_engine):
    """The ids of an image called "own", which each engine has made for itself."""
    ids = []
    for engine in (unix_engine, tcp_engine):
        with engine.client() as client:
            maker = client.create_container("reeval-test-plain", "true")
            ids.append(client.commit(maker, "own")["Id"])
            client.remove_container(maker)
    yield ids
    for engine in (unix_engine, tcp_engine):
        with engine.client() as client:
            client.remove_image("own")


def test_a_fingerprint_is_the_same_on_every_engine(
    project, use, unix_engine, tcp_engine, own_images
):
    use(unix_engine.address, tcp_engine.address, image="own")
    project.evals("""
        @pytest.mark.parametrize("case", "ab")
        async def test_e(c, case):
            assert await c.exec("true")
    """)

    result = project.run()

    assert [attempt["image"] for attempt in result.attempts] == own_images
    assert own_images[0] != own_images[1]
    assert {cell["fingerprint"]["image"] for cell in result.cells} == {own_images[0][7:19]}


class SeveralEngines(FakeSandbox):
    """Folders that stand for engines. Each fails with the code that `failures` has for it."""

    names: tuple[str, ...]
    failures: ClassVar[dict[str, Code]] = {}

    def per_engine(self):
        return {name: self.model_copy(update={"names": (name,)}) for name in self.names}

    async def prepare(self, layers, host):
        self._fail()
        return await super().prepare(layers, host)

    async def launch(self, image, *, network):
        self._fail()
        return await super().launch(image, network=network)

    def _fail(self):
        if code := self.failures.get(self.names[0]):
            raise ReevalError(code, "it failed")


@pytest.fixture
def failures(monkeypatch):
    monkeypatch.setattr(SeveralEngines, "failures", {})
    monkeypatch.setattr(engines, "_without_engines_since", {})
    return SeveralEngines.failures


async def test_the_work_of_a_failing_engine_is_shared_out(recipe, host, failures, said):
    three = recipe(sandbox=SeveralEngines(names=("one", "two", "three")))

    async def work(engine):
        if engine == "one":
            raise ReevalError(Code.SANDBOX_FAILED, "its disk is full")
        return engine

    used = Counter([await engines.on_any(three, host, n, work) for n in range(12)])

    assert used == {"two": 6, "three": 6}
    assert said == ["reeval: on one, its disk is full\nAttempts go to the other engines for now."]


async def test_a_failed_setup_is_not_tried_on_another_engine(open_sandbox, failures):
    log = []
    with pytest.raises(ReevalError) as raised:
        await open_sandbox(sandbox=SeveralEngines(names=("one", "two")), setup=["false"], log=log)
    assert raised.value.code is Code.SETUP_FAILED
    assert log.count("$ false\n") == 1


@pytest.mark.parametrize(
    ("failing", "code", "message"),
    [
        (["two"], Code.IMAGE_MISSING, "on two, it failed"),
        (
            ["one", "two"],
            Code.ENGINE_UNAVAILABLE,
            "no engine can be used: on one, it failed\non two, it failed",
        ),
    ],
)
async def test_what_stops_a_run_at_preflight(recipe, host, failures, failing, code, message):
    failures.update(dict.fromkeys(failing, code))
    with pytest.raises(ReevalError) as raised:
        await prepare(recipe(sandbox=SeveralEngines(names=("one", "two"))), host)
    assert (raised.value.code, raised.value.message) == (code, message)


async def test_an_image_and_a_snapshot_that_were_lost_with_an_engine_are_made_again(
    open_sandbox, failures, snapshots, monkeypatch
):
    monkeypatch.setattr(engines, "RESTART_WAIT_SECONDS", 0)
    environment = Environment("e", sandbox=SeveralEngines(names=("one", "two")), setup=["true"])
    failures["one"] = Code.ENGINE_UNAVAILABLE
    assert (await open_sandbox(environment)).engine == "two"

    failures.clear()
    assert (await open_sandbox(environment)).engine == "one"
    assert len(snapshots) == 2


async def test_with_no_engine_left_an_attempt_is_an_infra_error(
    open_sandbox, failures, monkeypatch
):
    monkeypatch.setattr(engines, "RESTART_WAIT_SECONDS", 0.1)
    sandbox = SeveralEngines(names=("one",))
    await open_sandbox(sandbox=sandbox)
    failures["one"] = Code.ENGINE_UNAVAILABLE
    with pytest.raises(ReevalError) as raised:
        await open_sandbox(sandbox=sandbox)
    assert raised.value.code is Code.SANDBOX_FAILED
