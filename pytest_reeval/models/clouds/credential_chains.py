"""A script that asks a cloud's library for credentials, and prints them as one line of JSON.

It runs in a process of its own, because the libraries read `os.environ`, which must not be given
the variables of `.env.local`. They also block, are slow to import, and log secrets at the debug
level. It imports nothing of pytest-reeval, so that it starts quickly.
"""

import json
import sys
from collections.abc import Callable
from datetime import UTC
from typing import Any


def bedrock(profile: str | None = None) -> dict[str, Any]:
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    if not (credentials := Session(profile=profile).get_credentials()):
        raise NoCredentialsError
    frozen = credentials.get_frozen_credentials()
    # botocore has no public way to read the time at which credentials expire.
    expiry = getattr(credentials, "_expiry_time", None)
    return {
        "access_key": frozen.access_key,
        "secret_key": frozen.secret_key,
        "token": frozen.token or "",
        "expires_at": expiry and expiry.timestamp(),
    }


def vertex() -> dict[str, Any]:
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any
    credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    credentials.refresh(Request())
    return {
        "token": credentials.token,
        "quota_project": credentials.quota_project_id or "",
        "expires_at": credentials.expiry and credentials.expiry.replace(tzinfo=UTC).timestamp(),
    }


def azure(scope: str) -> dict[str, Any]:
    from azure.identity import DefaultAzureCredential

    token = DefaultAzureCredential().get_token(scope)
    return {"token": token.token, "expires_at": token.expires_on}


CHAINS: dict[str, Callable[..., dict[str, Any]]] = {
    "bedrock": bedrock,
    "vertex": vertex,
    "azure": azure,
}

if __name__ == "__main__":
    try:
        result = CHAINS[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        # Google's errors have the whole reply of the token endpoint as a second argument.
        said = error.args[0] if error.args and isinstance(error.args[0], str) else str(error)
        result = {"error": said or type(error).__name__}
    print(f"\n{json.dumps(result)}")
