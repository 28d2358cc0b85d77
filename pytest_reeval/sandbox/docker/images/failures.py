"""Tells a mistake in a build from a failure of the network or of the machine."""

from __future__ import annotations

import errno
import re

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.engine import root_cause

_SIGNS = (
    (
        Code.IMAGE_RESOURCE,
        r"no space left on device|ENOSPC|disk quota exceeded|don't have enough free space",
        "The disk is full: free some space (see `docker system df`), then run again.",
    ),
    (
        Code.IMAGE_RESOURCE,
        r"(exited with|exit code:|exit status) 137\b|out of memory|cannot allocate memory",
        "It was killed, usually for lack of memory: give the engine more, then run again.",
    ),
    (
        Code.IMAGE_CONFIG,
        r"certificate.verif\w+.failed|self.signed.cert|unable.to.(get.local.issuer|verify)"
        r"|certificate signed by unknown authority",
        "A server's certificate is not trusted. Behind a company proxy, set SSL_CERT_FILE to its "
        "CA bundle; pulls use the engine's own trust store.",
    ),
    (
        Code.IMAGE_CONFIG,
        r"/bin/sh\W+(stat /bin/sh: )?no such file|executable file `/bin/sh` not found",
        "Start from a Debian or Ubuntu image: this one has no shell.",
    ),
    (
        Code.IMAGE_CONFIG,
        r"parse error.*unknown flag|(COPY|ADD|RUN) only supports the",
        "If the flag is spelled right, it is newer than the engine: upgrade that, or on Docker "
        "start the file with `# syntax=docker/dockerfile:1`.",
    ),
    (
        Code.IMAGE_CONFIG,
        r"network bridge not found",
        "The image of a syntax line runs on the engine's default network, and this engine has "
        "none. Use one that has, or Docker 23 or later without that line.",
    ),
    (
        Code.IMAGE_TRANSIENT,
        r"temporary failure|could not (resolve|connect)|failed to connect|no such host"
        r"|network is unreachable|connection (refused|reset|timed out)|read timed out"
        r"|(i/o|handshake) timeout|Client\.Timeout|server misbehaving|socket hang up"
        r"|hash sum mismatch|too ?many ?requests|bad gateway|service unavailable|gateway time-?out"
        r"|\b(EAI_AGAIN|ENOTFOUND|ETIMEDOUT|ECONNRESET|ECONNREFUSED|E429|E50[0234])\b",
        "It failed on the network three times: check the connection and any proxy, then run again.",
    ),
)


class StepFailed(Exception):
    """One step of a build failed. `fix` applies if its output shows no other cause."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


def classify(failure: StepFailed, output: str) -> tuple[Code, str]:
    """Return the error code for a failure, and its fix."""
    evidence = f"{failure}\n{output}"
    for code, sign, fix in _SIGNS:
        if re.search(sign, evidence, re.IGNORECASE):
            return code, fix
    return Code.IMAGE_CONFIG, failure.fix


def explain_os_error(error: OSError) -> ReevalError:
    """Return the error for a full disk, an unusable file of the host, or a lost engine."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "preparing an image filled this machine's disk. Free some space, then run again."
        return ReevalError(Code.IMAGE_RESOURCE, message)
    if error.filename:
        message = f"cannot use {error.filename} for an image ({error.strerror}). Check that path."
        return ReevalError(Code.IMAGE_CONFIG, message)
    cause = root_cause(error)
    message = f"the engine stopped answering while preparing an image ({cause}). Restart it."
    return ReevalError(Code.ENGINE_UNAVAILABLE, message)
