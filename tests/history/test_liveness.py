import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history.liveness import hold, is_live


def test_one_holder_at_a_time(store):
    with hold(store, "a"):
        assert (is_live(store, "a"), is_live(store, "b")) == (True, False)
        with pytest.raises(ReevalError) as raised, hold(store, "a"):
            pass
        assert raised.value.code is Code.RUN_LIVE
        assert is_live(store, "a")
    assert not is_live(store, "a")


def test_the_index_follows_a_live_run(store, save, case, reeval):
    def listed():
        (run,) = reeval("history", "--json").data["runs"]
        return run["state"], run["attempts"]

    id = save(case("a", "..."), ended_at=None)
    attempts = list(store.folder(id).rglob("attempt.json"))
    with hold(store, id):
        assert listed() == ("live", 3)
        attempts.pop().unlink()
        assert listed() == ("live", 2)
    assert listed() == ("killed", 2)
