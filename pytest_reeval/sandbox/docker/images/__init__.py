"""Building the images that containers start from, and the volumes that they mount."""

import hashlib
import re

DEFAULT_BASE = "node:22-bookworm-slim"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
REPOSITORY = "pytest-reeval"
"""The repository in which every layer that is built here is tagged."""


def tag_for(name: str, *inputs: object) -> str:
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    return f"{REPOSITORY}:{slug(name.removeprefix('the '))[:60] or 'layer'}-{digest[:16]}"


def slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9][a-z0-9.]*", name.lower()))[:200]
