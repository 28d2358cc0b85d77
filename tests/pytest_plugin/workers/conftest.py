"""Machines made of namespaces: each has its own network, processes, project folder and /run."""

import functools
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ...support import SSHD, ssh_key, wait_until

CHECKOUT = "/mnt"
PORT = 2222


class Machine:
    def __init__(self, stack, *namespaces):
        self._stack = stack
        command = ["unshare", *namespaces, "--kill-child", "sh", "-c", "echo; exec sleep infinity"]
        self._first = self._start(command, stdout=subprocess.PIPE)
        self._first.stdout.readline()
        self.pid = int(subprocess.check_output(["pgrep", "-P", str(self._first.pid)]))
        self.enter = ["nsenter", f"--target={self.pid}", *namespaces]
        self.run("ip link set lo up")

    def run(self, script):
        return subprocess.check_output([*self.enter, "sh", "-ec", script], text=True)

    def serve(self, *command, **variables):
        self._start([*self.enter, *command], env=os.environ | variables, stdout=subprocess.DEVNULL)
        wait_until(lambda: f":{PORT}" in self.run("ss --listening --tcp --numeric"))

    def switch_off(self):
        self._first.kill()

    def _start(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.kill)
        return process


class Network:
    """The controller's machine, with a cable to each worker's."""

    def __init__(self, stack, project, folder):
        self._stack, self._project, self._folder = stack, project, folder
        self._hub = Machine(stack, "--net")
        self.workers = []
        self.command = [*self._hub.enter, sys.executable, "-m", "pytest"]
        project.launch = functools.partial(project.pytester.run, *self.command)

    @property
    def options(self):
        return ["-d", *(f"--tx={worker.spec}" for worker in self.workers)]

    def add(self, how, **variables):
        """A machine with a copy of the project as it is now, reached by ssh or by socket."""
        n = len(self.workers) + 1
        machine = Machine(self._stack, "--net", "--mount", "--pid", "--uts")
        machine.address, machine.disk = f"10.0.{n}.2", self._folder / f"disk{n}"
        shutil.copytree(self._project.root, machine.disk)
        self._hub.run(f"""
            ip link add cable{n} type veth peer name eth0 netns {machine.pid}
            ip address add 10.0.{n}.1/24 dev cable{n}
            ip link set cable{n} up
        """)
        machine.run(f"""
            ip address add {machine.address}/24 dev eth0
            ip link set eth0 up
            hostname machine{n}
            mount -t proc proc /proc
            mount --bind {machine.disk} {CHECKOUT}
            mount -t tmpfs none {self._project.root}
            mount -t tmpfs none /run
            mkdir /run/sshd
        """)
        machine.unplug = functools.partial(self._hub.run, f"ip link set cable{n} down")
        machine.spec = f"{getattr(self, f'_by_{how}')(machine, variables)}//chdir={CHECKOUT}"
        self.workers.append(machine)
        return machine

    def _by_socket(self, machine, variables):
        server = [sys.executable, "-m", "execnet.script.socketserver", f":{PORT}"]
        machine.serve(*server, **variables)
        return f"socket={machine.address}:{PORT}"

    def _by_ssh(self, machine, variables):
        key, config = self._folder / "key", self._folder / "ssh_config"
        if not key.exists():
            ssh_key(key)
            config.write_text(
                f"Port {PORT}\nIdentityFile {key}\nBatchMode yes\nLogLevel error\n"
                "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
            )
        inherited = {name: os.environ.get(name, "") for name in ("PYTHONPATH", "PYTEST_ADDOPTS")}
        settings = {
            "Port": PORT,
            "HostKey": key,
            "AuthorizedKeysFile": f"{key}.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": " ".join(f'{k}="{v}"' for k, v in (inherited | variables).items()),
        }
        machine.serve(SSHD, "-D", "-f", os.devnull, *(f"-o{k} {v}" for k, v in settings.items()))
        return f"ssh={machine.address}//ssh_config={config}//python={sys.executable}"


@pytest.fixture
def network(project, require, tmp_path):
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "ssh"))) and Path(SSHD).exists()
    require(has_tools and os.geteuid() == 0, "remote workers need root, iproute2 and OpenSSH")
    with ExitStack() as stack:
        yield Network(stack, project, tmp_path)
