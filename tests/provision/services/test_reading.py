"""What a Compose file comes to, and what is refused. None of this needs an engine."""

import tarfile
from dataclasses import replace

import pytest

from pytest_reeval import directory, docker, secret, service
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.provision.services.reading import from_json, read_services, to_json
from pytest_reeval.provision.services.running import to_launch

KEY = "sk-9fQ2xLm7Zr4Tb8Vn1Kd6"


@pytest.fixture
def read(recipe, host):
    def read(services, variables={}, **fields):  # noqa: B006
        made = recipe(services=services, sandbox=docker(), **fields)
        notes = made.check()
        found = read_services(made, made.on(own := replace(host, variables=variables)))
        found.notes, found.by_name = notes, {spec.name: spec for spec in found.specs}
        found.launch = lambda: to_launch(from_json(to_json(found.specs)), made, own, 1)
        return found

    return read


def refusal(read, *args):
    with pytest.raises(ReevalError) as raised:
        read(*args)
    return raised.value


def files_of(spec):
    with tarfile.open(spec.archive) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


SHOP = """
    services:
      app:
        env_file: missing.env
        ports: ["80:8000"]
        links: ["db:database"]
        depends_on: {migrate: {condition: service_completed_successfully}}
      migrate:
        image: tools
        command: sh -c 'echo $$HOME'
        depends_on: {db: {condition: service_healthy}, cache: {condition: service_started}}
      db:
        image: postgres:${VERSION:-17}
        container_name: shop-db
        networks: {default: {aliases: [pg]}}
        ports: ["5433:5432", "53/udp"]
        healthcheck: {test: pg_isready}
        restart: always
      cache: {image: redis}
      admin: {image: adminer, profiles: [tools]}
"""


def test_a_file_comes_to_its_services(read, compose_file):
    found = read(compose_file(SHOP, {".env": "VERSION=16"}, exclude="app")).by_name

    assert [*found] == ["app", "cache", "db", "migrate"]
    assert found["app"].is_sandbox
    db, migrate = found["db"], found["migrate"]
    assert (db.image, db.aliases) == ("postgres:16", ("shop-db", "pg", "database"))
    assert (db.ready_ports, db.published, db.restarts) == ((5432,), {"5433": 5432}, True)
    assert db.check == ("/bin/sh", "-c", "pg_isready")
    assert (migrate.is_job, migrate.command) == (True, ("sh", "-c", "echo $HOME"))
    assert migrate.depends_on == {"cache": "started", "db": "ready"}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"only": "migrate"}, ["cache", "db", "migrate"]),
        ({"only": "admin"}, ["admin"]),
        ({"profiles": "tools", "exclude": "app"}, ["admin", "app", "cache", "db", "migrate"]),
    ],
)
def test_services_are_chosen(read, compose_file, options, names):
    assert [*read(compose_file(SHOP, **options)).by_name] == names


def test_a_service_replaces_that_of_a_file(read, compose_file):
    found = read([{"db": service("mysql")}, compose_file(SHOP, only="db")])

    assert found.by_name["db"].image == "mysql"


@pytest.mark.parametrize(
    ("line", "reason", "permission"),
    [
        ("privileged: true", "privileged: true may let", "privileged"),
        ("network_mode: host", "network_mode: host may let", "network_mode"),
        ("cap_add: [NET_ADMIN]", "cap_add: NET_ADMIN may let", "cap_add"),
        ("pid: host", "pid: host may let", "pid"),
        ("security_opt: [seccomp=unconfined]", "security_opt", "security_opt"),
        ("volumes: ['/srv/data:/data']", "mounts /srv/data, which is outside", "/srv"),
        ("volumes: ['./link:/data']", "link, which is outside", "/srv"),
        ("network_mode: 'container:other'", "container:other is not supported", None),
        ("deploy: {replicas: 2}", "more than one replica", None),
        ("volumes: ['kept:/data']", "volume kept is kept outside Compose", None),
        ("post_start: [{command: ls}]", "post_start is not supported", None),
        ("build: https://example.com/a.git", "is not a folder of this machine", None),
        ("imagge: x", "Compose cannot read it", None),
        ("environment: {A: '${A:?}'}", "set it with compose(env=...)", None),
    ],
)
def test_what_is_refused(read, compose_file, tmp_path, line, reason, permission):
    text = f"volumes: {{kept: {{external: true}}}}\nservices:\n  a:\n    image: x\n    {line}\n"
    declared = compose_file(text)
    (tmp_path / "shop/link").symlink_to("/srv/data")

    assert reason in refusal(read, declared).message
    if permission:
        assert reason in refusal(read, compose_file(text, allow=["devices", "/mnt"])).message
        assert read(compose_file(text, allow=permission)).specs


MOUNTS = """
    services:
      a:
        image: x
        volumes: [".:/app", "./init.sql:/init/1.sql", "/etc/localtime:/etc/localtime"]
        secrets: [password]
        configs: [{source: motd, target: /etc/motd}]
    secrets: {password: {file: password.txt}}
    configs: {motd: {content: "$$5"}}
"""


def test_mounted_files_are_copied_without_evals_or_secrets(read, compose_file):
    files = {"init.sql": f"key {KEY}", "password.txt": "shop", ".env": f"API_KEY={KEY}"}
    files |= {"evals/test_it.py": "import pytest_reeval", "evals/hidden/answer": "42"}
    found = read(compose_file(MOUNTS, files))

    copied = files_of(found.specs[0])
    assert {*copied} == {
        *("app/compose.yaml", "app/init.sql", "app/password.txt"),
        *("init/1.sql", "run/secrets/password"),
    }
    assert copied["init/1.sql"] == b"key REDACTED"
    assert "init/1.sql" in found.masked
    assert found.specs[0].texts == {"etc/motd": "$5"}


def test_the_digest_follows_the_files_and_not_their_folder_or_the_timeout(read, compose_file):
    files = {"init.sql": "a", "password.txt": "shop"}
    first = read(compose_file(MOUNTS, files)).digests

    assert read(compose_file(MOUNTS, files, name="my café", timeout=5)).digests == first
    assert read(compose_file(MOUNTS, files | {"init.sql": "b"})).digests != first


def test_the_digest_follows_a_build(read, compose_file):
    def digests(content):
        files = {"api/Dockerfile": "FROM x\nCOPY . .", "api/main.py": content}
        return read(compose_file("services: {a: {build: api}}", files)).digests

    assert digests("a") == digests("a") != digests("b")


def test_a_file_from_windows_is_the_same(read, compose_file):
    text = "services:\n  a:\n    image: x\n    environment: {NAME: café}\n"
    saved = {"compose.yaml": "\ufeff" + text.replace("\n", "\r\n")}

    assert read(compose_file("", saved)).specs == read(compose_file(text)).specs


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("environment: {OTHER: '${API_KEY}'}", ".env"),
        ("environment: [API_KEY]", ".env"),
        ("env_file: .env", ".env"),
        ("env_file: api/.env.local", "api/.env.local"),
        ("command: 'serve --key ${API_KEY}'", ".env"),
        ("secrets: [key]", ".env"),
    ],
)
def test_a_secret_gets_in_only_if_it_is_exposed(read, compose_file, line, file):
    text = f"secrets: {{key: {{environment: API_KEY}}}}\nservices:\n  a:\n    image: x\n    {line}"
    files = {file: f"API_KEY={KEY}"}

    error = refusal(read, compose_file(text, files))
    assert "would hold a secret" in error.message
    assert KEY not in error.message

    throwaway = read(compose_file(text, files, env={"API_KEY": "none"}), {"API_KEY": KEY})
    assert KEY not in repr(throwaway.launch())

    exposed = compose_file(text, files, env={"API_KEY": secret(expose=True)})
    found = read(exposed, {"API_KEY": KEY})
    assert KEY not in repr(found.specs)
    assert KEY in repr(found.launch())
    assert "API_KEY is in a service as its real value" in found.notes[0]


def test_the_shell_gives_a_file_nothing(read, compose_file, monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)
    text = (
        "services: {a: {image: x, environment: [API_KEY, 'B=${API_KEY}', 'C=@@secret:API_KEY@@']}}"
    )
    found = read(compose_file(text), {"API_KEY": KEY})

    assert KEY not in repr(found.launch())
    assert "gets an empty value for API_KEY" in found.notes[0]


def test_a_throwaway_password_is_text_and_a_real_one_is_not(read):
    assert read({"db": service("postgres", env={"POSTGRES_PASSWORD": "x7Gq2pLw9z"})}).specs

    real = {"db": service("postgres", env={"POSTGRES_PASSWORD": KEY})}
    assert "POSTGRES_PASSWORD would hold a secret" in refusal(read, real, {"API_KEY": KEY}).message


def test_an_exposed_secret_must_be_set_and_stays_out_of_the_sandbox(read, recipe, host):
    services = {"a": service("x", env={"API_KEY": secret(expose=True)})}

    assert refusal(read(services).launch).code is Code.SECRET_UNSET
    extended = recipe(services=services).on(host)
    assert (extended.declared, extended.exposed) == ({"API_KEY"}, set())


def test_a_service_that_is_the_app_is_pointed_out(read, compose_file, tmp_path):
    file = compose_file("services: {app: {build: .}}", {"Dockerfile": "FROM x"})

    (note,) = read(file, files=directory(tmp_path / "shop")).notes
    assert 'add exclude="app"' in note


def test_a_backend_without_services_refuses_in_the_plan(recipe):
    with pytest.raises(ReevalError, match="the fake sandbox cannot run services") as raised:
        recipe(services={"db": "postgres"}).check()
    assert raised.value.code is Code.UNSUPPORTED
