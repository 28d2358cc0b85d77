import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.images import context
from pytest_reeval.sandbox.docker.images.dockerfile import BaseImage, BuildOptions, Dockerfile
from pytest_reeval.sandbox.docker.images.syntax import instructions

from ....seeded import seeded

ON_OUR_BASE = "ARG REEVAL_BASE\nFROM ${REEVAL_BASE}\n"


@pytest.fixture
def project(tmp_path):
    """Write a Dockerfile and other files, and return the options that build it."""

    def project(dockerfile, files={}, **options):  # noqa: B006
        for name, text in {"Dockerfile": dockerfile, **files}.items():
            path = tmp_path / "my project é" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        return BuildOptions(tmp_path / "my project é" / "Dockerfile", **options)

    return project


STAGES = """\
# FROM comment
ARG V=1 REGISTRY
ARG NAME="two:${V}"
from --platform=linux/arm64 \\
# note

  one:1 AS Build
RUN python -c '\\
from os import path'
FROM unused AS other
FROM --platform=$BUILDPLATFORM ${REGISTRY:+$REGISTRY/}$NAME AS two
COPY <<-"END" <<TWO /
\tFROM heredoc
\tEND
FROM heredoc
TWO
FROM ${BASE:-three:${TARGETARCH}} AS three
FROM scratch AS empty
FROM two
COPY --from=0 a a
RUN --mount=from=three,target=/a --mount=type=cache,from=four,target=/b echo $((1 << 2))
COPY --link --from=five:$V a a
COPY --from=empty a a
"""


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "five:1 four one:1 three:amd64 two:1"),
        ({"target": "two", "arguments": {"V": "9", "REGISTRY": "r"}}, "r/two:9"),
        ({"target": "BUILD"}, "one:1"),
    ],
)
def test_only_the_images_that_the_target_needs_are_pulled(project, options, names):
    _, images = Dockerfile.read(project(STAGES, **options)).needs("linux/amd64")
    platforms = {"one:1": "linux/arm64"}
    assert sorted(images) == [BaseImage(name, platforms.get(name)) for name in names.split()]


def test_a_stage_may_have_the_name_of_its_image(project):
    path = project("# escape=`\nFROM `\n node AS node\nRUN dir c:\\\nFROM node")
    assert Dockerfile.read(path).needs("linux/amd64")[1] == [BaseImage("node")]


def test_an_unknown_target_is_told_with_the_stages(project):
    with pytest.raises(ReevalError, match=r"no stage tow\. Its stages are build, empty, other"):
        Dockerfile.read(project(STAGES, target="tow")).needs("linux/amd64")


@seeded(300)
@given(
    st.lists(st.sampled_from([*"\n \t\\#'\"", "RUN ", "COPY ", "<<", "<<-", "E", "--a", "\nE\n"]))
)
def test_the_instructions_together_are_the_text(parts):
    text = "".join(parts) + "\nE\n\nEND"
    steps = list(instructions(text))
    assert "".join(step.source + (step.heredocs or "") for step in steps) == f"{text}\n"
    for step in steps:
        assert step.with_flags(["--other"]).source.count("\n") == step.source.count("\n")


@pytest.mark.parametrize(
    ("instruction", "names"),
    [
        ("RUN true", ""),
        ("COPY --from=other /a.txt /", ""),
        ("COPY --chown=1:1 a.txt ./src/b.txt /app/", "a.txt src src/b.txt"),
        ("RUN --mount=type=bind,src=a.txt,target=/a --mount=type=cache,target=/b true", "a.txt"),
        ("RUN --mount=target=/a true", "Dockerfile a.txt link src src/b.txt"),
        ("COPY <<END a.txt /a/\nCOPY src /\nEND", "a.txt"),
        ("add /*.txt /app/", "a.txt"),
        ("COPY . /app", "Dockerfile a.txt link src src/b.txt"),
        ("COPY link /app", "Dockerfile a.txt link src src/b.txt"),
        ("COPY $NAME /app", "Dockerfile a.txt link src src/b.txt"),
        ('COPY ["a.txt", "/app"]', "Dockerfile a.txt link src src/b.txt"),
    ],
)
def test_the_context_is_what_may_be_copied(project, instruction, names):
    files = ["a.txt", "src/b.txt", ".env", ".env.local", ".reeval/run.json", "src/.reeval/run.json"]
    path = project(f"FROM x\n{instruction}", dict.fromkeys(files, ""))
    (path.dockerfile.parent / "link").symlink_to("src")
    assert Dockerfile.read(path).context.names == names.split()


@pytest.mark.parametrize(
    ("more", "ignored", "kept"),
    [
        ("", "", []),
        ("COPY evals /e", "", []),
        ("COPY ./evals/hidden/ /h", "", ["evals/hidden/test_h.py"]),
        ("COPY reeval.yaml /", "", ["reeval.yaml"]),
        ("", "!evals/test_e.py", ["evals/test_e.py"]),
    ],
)
def test_evals_and_hidden_tests_are_in_a_context_only_by_name(project, more, ignored, kept):
    private = {
        "evals/hidden/test_h.py": "assert answer == 42",
        "evals/test_e.py": "import pytest_reeval",
        "reeval.yaml": "",
    }
    files = {**private, "tests/test_app.py": "import app", ".dockerignore": ignored}

    names = Dockerfile.read(project(f"FROM a\nCOPY . /app\n{more}", files)).context.names

    assert "tests/test_app.py" in names
    assert [name for name in private if name in names] == kept


def test_a_dockerfiles_own_ignore_file_wins(project):
    files = {"a": "", "b": "", ".dockerignore": "a", "Dockerfile.dockerignore": "b\nDockerfile*"}
    names = Dockerfile.read(project("FROM x\nCOPY . .", files)).context.names
    assert names == [".dockerignore", "a"]


def test_a_context_past_the_limit_is_refused(project, monkeypatch):
    monkeypatch.setattr(context, "MAX_BYTES", 1000)
    with pytest.raises(ReevalError, match=r"too large.*\.dockerignore"):
        Dockerfile.read(project("FROM x\nCOPY . .", {"big": "x" * 1001}))


@pytest.mark.parametrize("has_settings", [False, True])
async def test_a_build_takes_files_as_people_save_them(
    prepare, project, plain_host, host, sh, said, unique, has_settings
):
    if has_settings:
        host.variables["PIP_INDEX_URL"] = "http://127.0.0.1:1/simple"
    dockerfile = f'{ON_OUR_BASE}ENV A="{unique} a b"\nCOPY . /app\nRUN ls -A /app \\\n > /listed'
    path = project(
        "\ufeff" + dockerfile.replace("\n", "\r\n"),
        {
            ".dockerignore": "\ufeff*.log\r\n# kept.log\r\n!kept.log\r\nDockerfile\r\n",
            "dropped.log": "",
            "kept.log": "one",
            ".env": "KEY=1",
        },
    )
    image = await prepare(dockerfile=path)
    assert sh(image, "cat /listed; echo $A") == f".dockerignore\nkept.log\n{unique} a b"
    assert said[0] == "building my project é/Dockerfile ..."
    assert not any("toolchain" in line for line in said)

    (path.dockerfile.parent / "dropped.log").write_text("changed")
    said.clear()
    assert await prepare(dockerfile=path) == image
    assert said == []

    (path.dockerfile.parent / "kept.log").write_text("two")
    assert sh(await prepare(dockerfile=path), "cat /app/kept.log") == "two"


async def test_another_base_gets_the_toolchain(prepare, project, sh, unique):
    path = project(f"FROM reeval-test-plain\nENV PATH=/{unique}:$PATH\nUSER nobody")
    image = await prepare(dockerfile=path)
    assert sh(image, "node --version; rg --version").startswith("v22.")
    assert sh(image, "echo $PATH").startswith(f"/{unique}:")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"{ON_OUR_BASE}RUN echo oh no; exit 3", r"`RUN echo oh no; exit 3`.*3\. Fix.*\n  oh no\n"),
        (f"{ON_OUR_BASE}RUM true", r"line 3: unknown instruction: RUM"),
        (f"{ON_OUR_BASE}COPY absent /", r"`COPY absent /`"),
        (f"{ON_OUR_BASE}RUN --new true", r"line 3: .nknown flag.*newer than the engine"),
        ("", r"empty|no instructions"),
    ],
)
async def test_a_mistake_is_told(prepare, project, host, docker_engine, text, told):
    host.variables["PIP_INDEX_URL"] = "http://127.0.0.1:1/simple"
    with pytest.raises(ReevalError, match=told) as raised:
        await prepare(dockerfile=project(text))
    assert raised.value.code is Code.IMAGE_CONFIG
    (log,) = host.cache.glob("images/*.log")
    drafts = {"label": f"pytest-reeval.draft=pytest-reeval-{log.stem}-draft"}
    assert docker_engine.images(all=True, filters=drafts) == []


async def test_a_dockerfile_that_cannot_be_read_is_told(prepare, tmp_path):
    with pytest.raises(ReevalError, match=r"absent for an image \(No such file"):
        await prepare(dockerfile=BuildOptions(tmp_path / "absent"))
    (tmp_path / "wide").write_text("FROM x", encoding="utf-16")
    with pytest.raises(ReevalError, match="Save it as UTF-8"):
        await prepare(dockerfile=BuildOptions(tmp_path / "wide"))
