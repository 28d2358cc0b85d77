"""Docker engines of the tests' own, which they may kill, silence and restart."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from .support import free_port

IMAGE = "reeval-test-plain"

_NO_NETWORK = "--bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false"


class Dockerd:
    def __init__(self, folder, *, tcp, program):
        self.program = program
        self.folder = folder
        self.socket = folder / "docker.sock"
        self.address = f"tcp://127.0.0.1:{free_port()}" if tcp else f"unix://{self.socket}"
        self._process = None

    def start(self):
        """Returns once it answers. It keeps the images that it had."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGCONT)
            return
        folder = self.folder
        (folder / "daemon.json").write_text("{}")
        for stale in (folder / "pid", folder / "exec/containerd/containerd.pid"):
            stale.unlink(missing_ok=True)
        command = [
            *[self.program, *_NO_NETWORK.split(), "--tls=false", "--shutdown-timeout=1"],
            "--userland-proxy=false",
            *(f"--host={address}" for address in {self.address, f"unix://{self.socket}"}),
            f"--config-file={folder}/daemon.json",
            f"--data-root={folder}/data",
            f"--exec-root={folder}/exec",
            f"--pidfile={folder}/pid",
            f"--containerd-namespace={folder.name.encode().hex()}",
        ]
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True
            )
        while not self._answers():
            assert self._process.poll() is None, (folder / "log").read_text()[-3000:]
            time.sleep(0.1)

    def kill(self):
        """As a crash does: every connection closes, and the containers stay until `start`."""
        self._process.kill()
        self._process.wait()

    def silence(self):
        """As a pulled cable does: connections stay open and nothing answers, until `start`."""
        self._process.send_signal(signal.SIGSTOP)

    def stop(self):
        """As `systemctl stop docker` does: it ends its containers first."""
        self._process.terminate()
        self._process.wait()

    def client(self):
        from docker import APIClient

        return closing(APIClient(f"unix://{self.socket}", version="1.41", timeout=120))

    def leftovers(self):
        """Its containers, and its images other than `IMAGE`."""
        with self.client() as client:
            images = [it for it in client.images() if it["RepoTags"] != [f"{IMAGE}:latest"]]
            return client.containers(all=True) + images

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as trial:
            if trial.connect_ex(str(self.socket)):
                return False
        with suppress(OSError), self.client() as client:
            return client.ping()
        return False


def _end_forgotten_shims(folder):
    """An engine that is killed as it starts a container never finds that one's shim again."""

    def pids(*criteria):
        return subprocess.run(["pgrep", *criteria], capture_output=True).stdout.split()

    for shim in pids("--full", f"containerd-shim.* -address {folder}/"):
        for pid in (*pids("--parent", shim), shim):
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextmanager
def _running(docker_engine, require, *, tcp, program="dockerd", images=(IMAGE,)):
    require(shutil.which(program) and os.geteuid() == 0, "starting dockerd needs it, and root")
    # Not under TMPDIR, which may be too long for the paths of sockets.
    with tempfile.TemporaryDirectory(prefix="engine", dir="/tmp") as folder:
        # Deleting an image's files from a disk can take longer than the tests do.
        subprocess.run(["mount", "-t", "tmpfs", "engine", folder], check=True)
        engine = Dockerd(Path(folder), tcp=tcp, program=program)
        try:
            engine.start()
            with engine.client() as client:
                for image in images:
                    list(client.load_image(docker_engine.get_image(image)))
            yield engine
        finally:
            # Only an engine that runs can end its containers.
            engine.start()
            engine.stop()
            _end_forgotten_shims(folder)
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def unix_dockerd(docker_engine, require):
    with _running(docker_engine, require, tcp=False) as engine:
        yield engine


@pytest.fixture(scope="session")
def tcp_dockerd(docker_engine, require):
    with _running(docker_engine, require, tcp=True) as engine:
        yield engine


@pytest.fixture(scope="module")
def newer_dockerd(docker_engine, require):
    """Docker 23 or later, at a tcp:// address as a remote engine is. It has no image."""
    program = os.environ.get("REEVAL_TEST_NEWER_DOCKERD")
    require(program, "REEVAL_TEST_NEWER_DOCKERD does not name a dockerd of version 23 or later")
    with _running(docker_engine, require, tcp=True, program=program, images=()) as engine:
        yield engine


@pytest.fixture
def unix_engine(unix_dockerd):
    """A running `Dockerd` that has `IMAGE`. A test may leave it in any state."""
    unix_dockerd.start()
    return unix_dockerd


@pytest.fixture
def tcp_engine(tcp_dockerd):
    """A second one, at a tcp:// address on loopback."""
    tcp_dockerd.start()
    return tcp_dockerd
