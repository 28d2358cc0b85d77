import pytest

from pytest_reeval import direct, vercel
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.judge.options import FakeJudge, JudgeOptions, State
from pytest_reeval.spec.declared import Origin


@pytest.fixture
def read(tmp_path):
    return lambda data: JudgeOptions.from_data(data, Origin("reeval.yaml", tmp_path, True))


def test_levels_merge_by_field_and_state_by_key(read):
    config = read({"model": "openai/a", "threshold": 0.5, "state": {"diff": ["src/"]}})
    module = read({"model": "openai/b", "state": {"transcript": "tools", "task": False}})
    call = read({"threshold": 0.8, "state": {"task": True}})

    for merged in (call.over(module).over(config), call.over(module.over(config))):
        assert (merged.model, merged.threshold) == ("openai/b", 0.8)
        assert merged.state == State(diff=["src/"], transcript="tools")


@pytest.mark.parametrize("kind", ["fake", "fake-judge", "fake_judge"])
def test_a_fake_can_be_data(read, kind):
    options = read({"model": {"kind": kind, "score": 0.3}})
    assert options.model == FakeJudge(score=0.3)
    assert options.route([direct()]) is None


def test_options_with_a_function_can_be_written_down():
    def strict(shown):
        return 0

    written = JudgeOptions(model=FakeJudge(score=strict)).model_dump(mode="json")
    assert written["model"]["score"].endswith(".strict")


def test_a_gateway_is_spoken_to_in_the_api_that_suits_the_model(read):
    assert read({"model": "anthropic/m"}).route([direct()]).api == "anthropic"
    assert read({"model": "anthropic/m"}).route([vercel()]).api == "openai"
    decides = read({"model": "typesafe-ai/jev", "gateway": "vercel"}).route([direct(), vercel()])
    assert decides.url("/v1/systemone") == "https://ai-gateway.vercel.sh/typesafe/v1/systemone"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"threshold": 2}, r"threshold in reeval.yaml must be between 0 and 1 \(got 2\)"),
        ({"model": "jev"}, "model in reeval.yaml needs a provider prefix"),
        ({"model": "openai/"}, "needs a provider prefix"),
        ({"model": 3}, r'must be a "provider/model" string or fake_judge\(\)'),
        ({"model": {"kind": "fake-analysis"}}, r"or fake_judge\(\)"),
        ({"model": {"kind": "fake", "score": 80}}, "model.score .* must be between 0 and 1"),
        ({"diff": False}, 'unknown option "diff" .* Did you mean "state.diff"'),
        ({"state": {"transcipt": True}}, 'unknown option "transcipt" .* mean "transcript"'),
        ({"state": {"turns": "first"}}, r'state.turns .* must be "last" or "all" \(got "first"'),
        ({"state": {"transcript": 1}}, 'must be true, false, "tools" or "full"'),
        ({"state": {"diff": "src"}}, "state.diff .* must be true, false or a list of patterns"),
        ({"state": {"contents": True}}, "must be a list of paths or patterns"),
        ({"providerOptions": {"temperature": 0}}, "must map each provider to JSON"),
        ({"baseUrl": "localhost:11434"}, r"must be an http\(s\) URL"),
        ({"maxConcurrent": 0}, "at least 1"),
    ],
)
def test_a_mistake_is_told_in_one_line(read, data, message):
    with pytest.raises(ReevalError, match=message):
        read(data)
