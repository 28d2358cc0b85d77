from pytest_reeval.plan.redefined import redefined

TWICE = """
async def test_a(c): assert c.n
async def test_b(c): assert c.n
async def test_a(c): assert c.n
"""
SCOPES = """\
async def test_a(c): ...
class TestOne:
    async def test_a(self, c): ...
class TestTwo:
    async def test_a(self, c): ...
    async def test_a(self, c): ...
if NEW:
    async def test_b(c): ...
else:
    async def test_b(c): ...
"""


def test_only_a_name_that_is_lost_counts(tmp_path):
    (tmp_path / "a.py").write_text(SCOPES)

    assert list(redefined(tmp_path / "a.py")) == [("TestTwo::test_a", 5, 6)]


def test_it_is_refused_when_it_is_selected(project):
    project.evals(TWICE)

    refused = project.run()

    assert refused.code == 2
    assert "test_e.py::test_a is declared twice, at lines 5 and 7" in refused.out
    assert project.run("-k", "test_b").code == 0
