"""Peers and what they need, installed once in the user's cache."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-reeval"
COMPOSE = "docker-compose=2.40.1"


def installed(requirement, program, python=sys.executable):
    """The path of a package's program, in a virtual environment of its own."""
    venv = CACHE / requirement.replace("==", "-")
    if not (venv / "bin" / program).exists():
        if not shutil.which(python):
            sys.exit(f"{requirement} needs {python}. Install it, or leave it out of --peers.")
        print(f"Installing {requirement} in {venv}", file=sys.stderr)
        env = os.environ | {"PYENV_VERSION": "3.13"}  # Or pyenv's shim refuses to start it.
        subprocess.run([python, "-m", "venv", venv], env=env, check=True)
        subprocess.run([venv / "bin/pip", "install", "-qq", requirement], check=True)
    return venv / "bin" / program


@functools.cache
def compose_variables():
    """What makes `docker compose` work."""
    if not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        return {}
    prefix = CACHE / COMPOSE.replace("=", "-")
    if not (prefix / "config.json").exists():
        if not shutil.which("micromamba"):
            sys.exit("Harbor and Inspect need `docker compose`. Install it, or leave them out.")
        create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge"]
        subprocess.run([*create, f"--prefix={prefix}", COMPOSE], check=True)
        config = {"cliPluginsExtraDirs": [str(prefix / "bin")]}
        (prefix / "config.json").write_text(json.dumps(config))
    return {"DOCKER_CONFIG": str(prefix)}
