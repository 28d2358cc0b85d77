import pytest
import yaml

from pytest_reeval import (
    Environment,
    Layer,
    ReevalError,
    Setup,
    directory,
    fake_sandbox,
    file,
    git,
    mcp,
    plugin,
    secret,
    skill,
)
from pytest_reeval.common.errors import Exit
from pytest_reeval.spec.declared import Origin

HERE = __file__.rpartition("/")[0]


def from_yaml(text, folder):
    return Environment.from_data(yaml.safe_load(text), Origin("reeval.yaml", folder, True))


def inline(name):
    return skill.inline(name, description="d", content="c")


def test_a_child_merges_over_its_parent_and_leaves_it_alone():
    base = Environment(
        "base",
        files={"a": "1", "b": "1"},
        setup="one",
        env={"A": "1", "B": "1"},
        rules="old",
        workspace=git("github:acme/app"),
        mcp={"s": mcp.stdio("old")},
        egress="deny-all",
    )
    child = base.extend(
        "child",
        files={"./b": "2"},
        setup=["two", Setup("three", timeout="1m")],
        env={"B": 2},
        rules="",
        mcp={"s": mcp.stdio("new", ["x"])},
    )
    assert (child.name, child.files, child.env) == (
        "child",
        {"a": "1", "b": "2"},
        {"A": "1", "B": "2"},
    )
    assert [(s.run, s.timeout) for s in child.setup] == [("one", 300), ("two", 300), ("three", 60)]
    assert (child.rules, child.mcp["s"].command) == ("", "new")
    assert (child.workspace, child.egress) == (base.workspace, base.egress)
    assert [layer.name for layer in child.layers] == ["base", "child"]
    assert (base.files["b"], len(base.setup)) == ("1", 1)


def test_a_layer_on_top_is_the_same_as_extending():
    base = Environment("base", files={"a": "1"})
    assert base.with_layer(Layer("x", setup="s")) == base.extend("x", setup="s")


def test_paths_are_relative_to_the_declaring_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    child = Environment("e").extend("c", files=[file("test_environment.py"), directory(".")])
    assert str(child.files["test_environment.py"].path) == __file__
    assert str(child.files["."][0].path) == git(".").repo == skill.npm("./").spec == HERE


def test_data_says_the_same_as_python(tmp_path):
    written = from_yaml(
        """
        kind: environment
        name: full
        workspace: {kind: git, repo: "github:acme/app", ref: v1, path: web, init: true, token: GH}
        files: {a.txt: text, b.md: {kind: file, path: rules.md}, lib: {kind: directory, path: .}}
        rules: {kind: file, path: rules.md}
        setup: [one, {run: two, timeout: 1m, everyAttempt: true}]
        env: {PORT: 80, API_KEY: {kind: secret, from: OTHER, hosts: [api.example.com]}}
        skills:
          - {kind: skill, source: local, path: ., only: a}
          - {kind: skill, source: git, repo: "github:acme/skills"}
          - {kind: skill, source: npm, spec: "@acme/skills@1.0.0"}
          - {kind: skill, source: inline, name: s, description: d, content: c}
        mcp:
          a: {kind: stdio, command: node, args: [a.js]}
          b: {kind: http, url: "https://example.com", headers: {X-Key: {kind: secret, name: K}}}
          c: {kind: sse, url: "https://example.com"}
        plugins:
          - {kind: plugin, source: local, path: ., build: make}
          - {kind: plugin, source: marketplace, spec: "lint@github:acme/tools", only: [skills]}
        egress: {allow: [example.com]}
        sandbox: {kind: fake}
        """,
        tmp_path,
    )
    rules = file(tmp_path / "rules.md")
    assert written == Environment(
        "full",
        workspace=git("https://github.com/acme/app/tree/v1/web", init=True, token="GH"),
        files={"a.txt": "text", "b.md": rules, "lib": tmp_path},
        rules=rules,
        setup=["one", Setup("two", timeout=60, every_attempt=True)],
        env={"PORT": "80", "API_KEY": secret("OTHER", hosts="api.example.com")},
        skills=[
            skill.local(tmp_path, only=["a"]),
            skill.git("github:acme/skills"),
            skill.npm("@acme/skills@1.0.0"),
            inline("s"),
        ],
        mcp={
            "a": mcp.stdio("node", ["a.js"]),
            "b": mcp.http("https://example.com", headers={"X-Key": secret("K")}),
            "c": mcp.sse("https://example.com"),
        },
        plugins=[
            plugin.local(tmp_path, build={"run": ["make"]}),
            plugin.marketplace("lint@github:acme/tools", only="skills"),
        ],
        egress={"allow": ["example.com"]},
        sandbox=fake_sandbox(),
    )


@pytest.mark.filterwarnings("error")
def test_it_can_be_dumped():
    declared = Environment(
        "e", env={"A": secret(expose=True)}, skills=inline("s"), files=file(__file__)
    )
    dumped = declared.model_dump(mode="json")
    assert (dumped["env"]["A"]["name"], dumped["skills"][0]["source"]) == ("A", "inline")


def test_data_can_list_layers(tmp_path):
    layers = "[{name: base, spec: {setup: one}}, {name: x, spec: {setup: two}}]"
    written = from_yaml(f"{{kind: environment, name: x, layers: {layers}}}", tmp_path)
    assert (written.name, [step.run for step in written.setup]) == ("x", ["one", "two"])
    with pytest.raises(ReevalError, match=r'"setpu" in layers\[0\] in reeval.yaml. Did you mean'):
        from_yaml("{name: x, layers: [{name: x, spec: {setpu: one}}]}", tmp_path)


def test_differences():
    base = Environment("base", workspace=git(".", ref="main"), files={"a": "1"}, rules="r")
    other = Environment(
        "other",
        workspace=git(".", ref="pr"),
        files={"a": "2"},
        skills=inline("house-greeting"),
        mcp={"docs": mcp.stdio("x")},
    )
    assert base.differences(base.extend("same")) == []
    assert base.differences(other) == [
        "workspace main -> pr",
        "+ skill house-greeting",
        "+ mcp docs",
        "files: a",
        "- rules",
    ]


def environment(**fields):
    return lambda: Environment("e", **fields)


@pytest.mark.parametrize(
    ("declare", "told"),
    [
        (environment(setpu="x"), 'unknown option "setpu" in @. Did you mean "setup"?'),
        (environment(image="node"), "It belongs to the sandbox: sandbox=docker(from_=...)"),
        (lambda: Environment("e").extend("c", rules=1), "rules in @ must be text or a file()"),
        (lambda: Environment("two words"), "name in @ must start with a letter"),
        (environment(files={"../x": ""}), 'files["../x"] in @ is outside the sandbox\'s folders'),
        (environment(files={"/etc/x": ""}), "is outside the sandbox's folders"),
        (environment(files={"~/a/../../x": ""}), "is outside the sandbox's folders"),
        (environment(files={"docs\\a.md": ""}), "Use forward slashes"),
        (environment(files={"docs/": ""}), "names a folder"),
        (
            environment(files={"a": {"x": 1}}),
            "files.a in @ must be text, bytes, file() or directory",
        ),
        (environment(files="fixtures"), "files in @ must be a directory(), or map each path"),
        (lambda: directory(".", glob="a\\"), "glob in @ must be a pattern"),
        (environment(setup=[""]), "setup[0].run in @ must be text that is not empty"),
        (lambda: Setup("x", cwd="/"), "cwd in @ is outside"),
        (environment(workspace="."), "workspace in @ must be such as git("),
        (lambda: git(".", rf="x"), 'Did you mean "ref"?'),
        (lambda: git(".", ref="--upload-pack=x"), "ref in @ must be a branch, a tag or a commit"),
        (lambda: git(".", ref="a:b"), "must be a branch"),
        (lambda: git(".", path="../x"), "path in @ must be a relative path"),
        (lambda: git("ext::sh -c x"), "must be an https, ssh, git or file URL"),
        (lambda: git("github:a/b#v1"), "Pass the branch, tag or commit as ref="),
        (lambda: git("git@example.com:a/b", token="T"), "only https can send"),
        (environment(skills=["skills/a"]), "skills[0] in @ must be such as skill.local("),
        (environment(skills=[{"source": "gti"}]), 'unknown source "gti" in skills[0] in @. Did'),
        (lambda: inline("House Style"), "name in @ must be in kebab-case"),
        (lambda: skill.inline("a", content="c"), "description in @ is missing"),
        (lambda: skill.npm("git+ssh://example.com/a"), "For a repository, use the git source"),
        (lambda: skill.npm("--registry=x"), "must be a name such as"),
        (environment(mcp=[mcp.stdio("x")]), "mcp in @ must be a mapping"),
        (environment(mcp={"a b": mcp.stdio("x")}), "must be named in letters"),
        (lambda: mcp.stdio("node", "a.js"), "args in @ must be a list of strings"),
        (lambda: mcp.http("example.com"), "url in @ must be an http(s) URL"),
        (lambda: plugin.local(".", only=["skill"]), 'only[0] in @ must be "skills"'),
        (lambda: plugin.marketplace("lint"), "must be name@marketplace"),
    ],
)
def test_a_mistake_is_one_line_with_its_place(declare, told):
    with pytest.raises(ReevalError) as caught:
        declare()
    before, _, after = told.partition(" @")
    message = caught.value.message
    assert before in message
    assert after in message.partition(before)[2]
    assert "test_environment.py:" in message
    assert ("\n" not in message, caught.value.code.exit) == (True, Exit.USAGE)
