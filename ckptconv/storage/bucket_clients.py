"""Clients for object stores. obstore moves the bytes, and botocore finds S3's settings where the AWS tools do."""

from __future__ import annotations

import functools
import os
import re
import threading
from datetime import timedelta
from typing import Any, NamedTuple

from ckptconv.errors import Code, refusal, require_extra

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_OWN_TO_A_MACHINE = ("iam-role", "container-role", "assume-role-with-web-identity")
_CREDENTIAL_LIFE = timedelta(minutes=5)  # botocore renews them ten minutes before they end
# Enough for one lost packet. A longer outage is waited out by the caller, who can be interrupted.
_RETRIES: Any = {"max_retries": 3, "backoff": {"max_backoff": timedelta(seconds=0.2)}}
_TIMEOUTS: Any = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "15m"}
_lock = threading.Lock()
_latest: list[tuple[str, str]] = []


class Clients(NamedTuple):
    store: Any
    s3: Any = None  # obstore cannot list unfinished uploads
    found: tuple[tuple[str, str], ...] = ()  # the settings that it has, as environment variables


def clients_for(scheme: str, bucket: str) -> Clients:
    require_extra(f"{scheme}://", "stores", "obstore", "botocore")
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS)))
    if broken := [name for name, value in settings if value.endswith("\r")]:
        message = f"{broken[0]} ends in a carriage return, as it does when it is read from a file saved on Windows"
        raise refusal(Code.BAD_OPTION, broken[0], message, "save that file with Unix line ends")
    with _lock:
        try:
            clients = _clients(scheme, bucket, settings)
        except ValueError as error:
            hint = "write AWS_ENDPOINT_URL like https://host:port, and check the other settings of the store"
            cause = str(error).partition(":")[0]  # what follows may hold a password
            raise refusal(Code.BAD_OPTION, bucket, f"cannot open {scheme}://{bucket}: {cause}", hint) from None
        _latest[:] = clients.found
    return clients


def settings_for_workers() -> dict[str, str]:
    """What was found in this machine's files, as environment variables for one that lacks those."""
    return dict(_latest)


@functools.lru_cache(maxsize=8)
def _clients(scheme: str, bucket: str, _settings: object) -> Clients:
    from obstore import store

    if scheme != "s3":
        return Clients(store.from_url(f"{scheme}://{bucket}", client_options=_TIMEOUTS, retry_config=_RETRIES))
    from botocore.config import Config
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    if region := os.environ.get("AWS_REGION"):  # the AWS command line heeds it, and botocore does not
        session.set_config_variable("region", region)
    credentials = session.get_credentials()
    s3 = session.create_client("s3", config=Config(connect_timeout=5, retries={"total_max_attempts": 1}))
    region, endpoint = s3.meta.region_name.replace("aws-global", "us-east-1"), s3.meta.endpoint_url
    options: dict[str, Any] = {"region": region}
    found = {"AWS_DEFAULT_REGION": region}
    if not re.fullmatch(r"https://s3(\.[\w-]+)?\.amazonaws\.com", endpoint):  # else obstore finds the same
        options["endpoint"] = found["AWS_ENDPOINT_URL"] = endpoint
    if credentials is None:  # a public bucket may still be read
        options["skip_signature"] = True
    else:
        options["credential_provider"] = Boto3CredentialProvider(session, ttl=_CREDENTIAL_LIFE)
        if credentials.method not in _OWN_TO_A_MACHINE:
            keys = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
            found |= {
                key: value for key, value in zip(keys, credentials.get_frozen_credentials(), strict=False) if value
            }
    http = _TIMEOUTS | {"allow_http": endpoint.startswith("http://")}
    mover = store.S3Store(bucket, client_options=http, retry_config=_RETRIES, **options)
    return Clients(mover, s3, tuple(found.items()))
