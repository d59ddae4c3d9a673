"""Clients for object stores. obstore moves the bytes, and botocore finds S3's settings where the AWS tools do."""

from __future__ import annotations

import functools
import os
import re
import threading
from datetime import timedelta
from typing import Any, NamedTuple

from ckptconv.errors import require_extra

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_OWN_TO_A_MACHINE = ("iam-role", "container-role", "assume-role-with-web-identity")
_CREDENTIAL_LIFE = timedelta(minutes=5)  # botocore renews them ten minutes before they end
# Enough for one lost packet. A longer outage is waited out by the caller, who can be interrupted.
_RETRIES: Any = {"max_retries": 3, "backoff": {"max_backoff": timedelta(seconds=0.2)}}
_TIMEOUTS: Any = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "15m"}
_lock = threading.Lock()
_found_for_workers: dict[str, str] = {}


class Clients(NamedTuple):
    store: Any
    s3: Any = None  # obstore cannot list unfinished uploads


def clients_for(scheme: str, bucket: str) -> Clients:
    require_extra(f"{scheme}://", "stores", "obstore", "botocore")
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS)))
    with _lock:
        return _clients(scheme, bucket, settings)


def settings_for_workers() -> dict[str, str]:
    """What was found in this machine's files, as environment variables for one that lacks those."""
    return dict(_found_for_workers)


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
    _found_for_workers.clear()
    _found_for_workers.update(found)
    http = _TIMEOUTS | {"allow_http": endpoint.startswith("http://")}
    return Clients(store.S3Store(bucket, client_options=http, retry_config=_RETRIES, **options), s3)
