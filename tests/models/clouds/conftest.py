"""Every test here runs with loopback alone, and sees none of this machine's cloud settings."""

import ctypes
import fcntl
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from pytest_reeval.judge.judge import judge
from pytest_reeval.judge.options import JudgeOptions
from pytest_reeval.models.meter import Meter
from pytest_reeval.network import connector
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS
from pytest_reeval.testing import ScriptedModel

from .stand_ins import STAND_INS

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1

CLOUD_VARIABLES = (
    *("AWS_", "BOTO_", "AZURE_", "IDENTITY_", "IMDS_", "MSI_", "ANTHROPIC_", "OPENAI_"),
    *("GOOGLE_", "GCE_", "GCLOUD_", "CLOUD_ML_", "CLOUDSDK_", "GEMINI_"),
)


@pytest.fixture(autouse=True)
def _no_network(require, monkeypatch):
    """Move this thread, and the threads and processes that it starts, to a new network."""
    libc = ctypes.CDLL(None)
    require(hasattr(libc, "unshare"), "a network namespace needs Linux")
    with open("/proc/thread-self/ns/net") as outside, ThreadPoolExecutor() as resolvers:
        require(libc.unshare(CLONE_NEWNET) == 0, "a network namespace needs root")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            # The usual threads for DNS may have been started outside, and would outlive the test.
            monkeypatch.setattr(connector, "_RESOLVERS", resolvers)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(autouse=True)
def _no_cloud_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(CLOUD_VARIABLES):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("HOME", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    # These keep each library from asking a metadata address.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


@pytest.fixture
def start_cloud(_no_network, http_server):
    """`start_cloud(kind)` is a running stand-in. It takes the scripted model's arguments too."""
    with ExitStack() as running:

        def start(kind, *script, **options):
            cloud = STAND_INS[kind](running.enter_context(ScriptedModel(*script, **options)))
            cloud.url = f"http://127.0.0.1:{http_server(cloud.handler()).server_port}"
            return cloud

        yield start


@pytest.fixture
def variables(_no_cloud_settings):
    """The host's variables, to which a test adds without changing this process's own."""
    return dict(os.environ)


@pytest.fixture
def signed_in(start_cloud, variables, tmp_path):
    """`signed_in(kind)` is a stand-in whose token endpoint is in `variables`."""

    def start(kind, **options):
        cloud = start_cloud(kind, **options)
        variables.update(cloud.variables(tmp_path))
        return cloud

    return start


@pytest.fixture
def traced():
    """What `ask` has logged."""
    return []


@pytest.fixture
def ask(host, variables, traced):
    """`await ask(cloud, model, **settings)` is a judge's answer through that cloud's gateway."""

    async def ask(cloud, model="anthropic/claude-sonnet-5-6", meter=None, **settings):
        options = JudgeOptions(model=model, gateway=cloud.config | settings)
        return await judge(
            "Is it polite?",
            {"output": "Hello"},
            options=options,
            route=options.route(DEFAULT_GATEWAYS),
            host=replace(host, variables=dict(variables)),
            meter=meter or Meter(),
            trace=lambda phase, message, raw=None: traced.append(f"{message} {raw}"),
        )

    return ask
