import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.images import context
from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile

ON_OUR_BASE = "ARG REEVAL_BASE\nFROM ${REEVAL_BASE}\n"


@pytest.fixture
def project(tmp_path):
    """Write a Dockerfile and other files, and return the Dockerfile's path."""

    def project(dockerfile, files={}):  # noqa: B006
        for name, text in {"Dockerfile": dockerfile, **files}.items():
            path = tmp_path / "my project é" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        return tmp_path / "my project é" / "Dockerfile"

    return project


def test_bases_are_the_images_that_are_spelled_out(project):
    path = project(
        "# FROM comment\nARG V\nfrom --platform=linux/amd64 \\\n# note\n\n  one:1 AS Build\n"
        "RUN python -c '\\\nfrom os import path'\nFROM build\nFROM two:$V\nFROM scratch\nFROM three"
    )
    assert Dockerfile.read(path).bases() == ["one:1", "three"]


@pytest.mark.parametrize(
    ("instruction", "names"),
    [
        ("RUN true", ""),
        ("COPY --from=other /a.txt /", ""),
        ("COPY --chown=1:1 a.txt ./src/b.txt /app/", "a.txt src src/b.txt"),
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
    (path.parent / "link").symlink_to("src")
    assert Dockerfile.read(path).context.names == names.split()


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
    assert sh(image, "cat /listed; echo $A").split() == ["kept.log", unique, "a", "b"]
    assert said[0] == "building my project é/Dockerfile ..."
    assert not any("toolchain" in line for line in said)

    (path.parent / "dropped.log").write_text("changed")
    said.clear()
    assert await prepare(dockerfile=path) == image
    assert said == []

    (path.parent / "kept.log").write_text("two")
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
        (f"{ON_OUR_BASE}RUN --mount=type=cache,target=/a true", r"BuildKit syntax"),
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
        await prepare(dockerfile=tmp_path / "absent")
    (tmp_path / "wide").write_text("FROM x", encoding="utf-16")
    with pytest.raises(ReevalError, match="Save it as UTF-8"):
        await prepare(dockerfile=tmp_path / "wide")
