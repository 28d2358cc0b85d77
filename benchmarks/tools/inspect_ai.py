import functools
import json
import re
import subprocess

from measuring import timed

from tools.installing import compose_variables, installed

_OLDEST_ENGINE = (24, 0, 6)


class Inspect:
    name = "Inspect AI"
    task = "inspect"

    def __init__(self):
        self._program = installed("inspect-ai==0.3.299", "inspect")

    def can_run(self, workload):
        return not workload.has_agent and (not workload.image or _engine_will_do())

    def run(self, workload, folder):
        twice = 2 * workload.concurrency
        command = [
            *(self._program, "eval", "workloads.py", "--model=none", "--log-dir=logs"),
            *("--display=none", "--no-log-realtime", "--ctl-server=false"),
            f"--epochs={workload.attempts}",
            f"--max-subprocesses={twice}",
        ]
        env = workload.variables
        if workload.image:
            # A sample sleeps for up to a second before it asks for a sandbox, so more are started.
            command += [f"--max-samples={twice}", f"--max-sandboxes={workload.concurrency}"]
            command += ["--sandbox-prebuilt"]
            env |= compose_variables() | {"INSPECT_DOCKER_CLI_CONCURRENCY": str(twice)}
        else:
            command += [f"--max-samples={workload.concurrency}"]
        return timed(command, folder, env)

    def passes(self, folder):
        (log,) = folder.glob("logs/*.eval")
        dump = json.loads(subprocess.check_output([self._program, "log", "dump", log]))
        scores = [(sample.get("scores") or {}).get("checks", {}) for sample in dump["samples"]]
        return [score.get("value") for score in scores].count("C")


@functools.cache
def _engine_will_do():
    version = subprocess.check_output(["docker", "version", "--format={{.Server.Version}}"])
    numbers = tuple(map(int, re.findall(rb"\d+", version)[:3]))
    if numbers < _OLDEST_ENGINE:
        print(
            f"Inspect AI is left out of W1 to W3: it needs Docker 24.0.6 or later, and this engine "
            f"is {version.decode().strip()}. Set DOCKER_HOST to a newer one."
        )
    return numbers >= _OLDEST_ENGINE
