"""Under xdist."""

EVALS = r"""
BAD_BYTES = r"printf 'a\377\033[2J' | tee screen > $(printf 'name\377'); printf '\377\0'"

@pytest.mark.reeval(runs=3)
async def test_passes(c):
    assert (await c.send("go")).edited()

@pytest.mark.reeval(harness=fake_harness(script=[[{"exec": BAD_BYTES}]]))
async def test_bad_bytes(c):
    turn = await c.send("go \udcff")
    c.observe("name", turn.diff.files[0].path)
    print(await c.read_file("screen"))
    c.check(await c.exec("cat name*; false"), "label \udcff")
    assert not turn.changed(), turn.diff.files[0].path

@pytest.mark.reeval(runs=2, gate={"pass_rate": 0.5})
async def test_late_gate(c):
    assert c.n == 1

@pytest.mark.reeval(environment=Environment("broken", setup=["false"]))
async def test_infra(c): ...

async def test_mistake(c): ...

@pytest.mark.skip
async def test_skipped(c): ...

def test_ordinary(): ...
"""


def test_results_are_those_of_one_process(project):
    def essence(result):
        attempts = [
            (each["id"], each["outcome"], [check["label"] for check in each["checks"]])
            for each in result.attempts
        ]
        cases = sorted(
            (case.get("name"), [part.tag for part in case])
            for case in result.junit.iter("testcase")
        )
        return result.code, result.outcomes, result.record["status"], attempts, cases

    project.evals(EVALS)

    alone, spread = project.run(), project.run("-n2")

    assert alone.outcomes == {"passed": 5, "failed": 2, "xfailed": 1, "errors": 1, "skipped": 1}
    assert essence(spread) == essence(alone)
    for result in (alone, spread):
        assert result.of("test_bad_bytes")["error"]["kind"] == "assertion"
        assert "\x1b" not in result.out


def test_no_attempt_is_made_on_every_worker(project):
    project.evals("async def test_e(c):\n    assert 1\ndef test_ordinary(): ...")

    result = project.run("-n2", "--dist=each")

    assert (result.code, result.record, result.outcomes["passed"]) == (2, None, 2)
    assert "--dist each would make every attempt once on each worker" in result.out


def test_x_exits_1(project):
    project.evals("@pytest.mark.reeval(runs=8)\nasync def test_e(c):\n    assert 0")

    result = project.run("-n2", "-x")

    assert result.code == 1
    assert result.record["endedAt"]
