"""What tests of several packages need: patience, a git repository, and servers."""

import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

SSHD = "/usr/sbin/sshd"
WAIT_SECONDS = 300
"""Seconds. Only a test that is going to fail waits so long, however busy the machine."""


def wait_until(condition):
    """For async tests there is the fixture `eventually`."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def git(*words, cwd=None):
    """What it prints, with none of this machine's settings."""
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    env = os.environ | dict.fromkeys(("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"), os.devnull)
    return subprocess.check_output(["git", *who, *words], cwd=cwd, env=env, text=True).strip()


def commit_all(folder=None):
    """Gives the SHA. The repository is made if need be."""
    git("-c", "init.defaultBranch=main", "init", "--quiet", cwd=folder)
    git("add", "--all", cwd=folder)
    git("commit", "--quiet", "--allow-empty", "--message=change", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder)


@contextmanager
def serving(handler, tls=None):
    """An HTTP server on loopback."""
    quiet = type(handler.__name__, (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ssh_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
