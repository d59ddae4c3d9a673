"""Clients for object stores. obstore moves the bytes, and botocore finds S3's settings where the AWS tools do."""

from __future__ import annotations

import functools
import os
import re
import threading
from datetime import timedelta
from typing import Any, NamedTuple

from ckptconv.errors import Code, refusal, require_extra
from ckptconv.storage.files import STORE_VARIABLES

_OWN_TO_A_MACHINE = ("iam-role", "container-role", "assume-role-with-web-identity")
_CREDENTIAL_LIFE = timedelta(minutes=5)  # botocore renews them ten minutes before they end
# Enough for one lost packet. A longer outage is waited out by the caller, who can be interrupted.
_RETRIES: Any = {"max_retries": 3, "backoff": {"max_backoff": timedelta(seconds=0.2)}}
_TIMEOUTS: Any = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "15m"}
_HTTP_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "read_timeout", "timeout", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "randomize_addresses", "default_content_type"),
)
_ENDPOINTS = ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "GOOGLE_BASE_URL")  # botocore checks S3's
_HINTS = {
    "s3": "write AWS_ENDPOINT_URL like https://host:port, and check the other settings of the store",
    "gs": "check GOOGLE_APPLICATION_CREDENTIALS and the other GOOGLE_ variables",
    "az": "check AZURE_STORAGE_ACCOUNT_NAME, its key or token, and the other AZURE_ variables",
}
_Settings = tuple[tuple[str, str], ...]
_lock = threading.Lock()
_latest: list[tuple[str, str]] = []


class Clients(NamedTuple):
    store: Any
    s3: Any = None  # obstore cannot list unfinished uploads
    found: _Settings = ()  # the settings that it has, as environment variables


def clients_for(scheme: str, bucket: str) -> Clients:
    require_extra(f"{scheme}://", "stores", "obstore", "botocore")
    from obstore.exceptions import BaseError

    start = STORE_VARIABLES[f"{scheme}://"]
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(start)))
    for name, value in settings:
        _check(name, value)
    with _lock:
        try:
            clients = _clients(scheme, bucket, settings)
        except (ValueError, BaseError) as error:
            message = f"cannot open {scheme}://{bucket}: {_without_values(error, settings)}"
            raise refusal(Code.BAD_OPTION, bucket, message, _HINTS[scheme]) from None
        if clients.found:  # a job may use another store beside S3
            _latest[:] = clients.found
    return clients


def settings_for_workers() -> dict[str, str]:
    """What was found in this machine's files, as environment variables for one that lacks those."""
    return dict(_latest)


def _check(name: str, value: str) -> None:
    """obstore panics on these."""
    if value.endswith("\r"):
        message = f"{name} ends in a carriage return, as it does when it is read from a file saved on Windows"
        raise refusal(Code.BAD_OPTION, name, message, "save that file with Unix line ends")
    if name.endswith("_TOKEN") and "\n" in value:
        raise refusal(Code.BAD_OPTION, name, f"{name} holds a line break", "give the token alone, on one line")
    if name in _ENDPOINTS and not re.fullmatch(r"https?://[^\s/]\S*", value, re.IGNORECASE):
        raise refusal(Code.BAD_OPTION, name, f"{name} is not a URL", "write it like https://host:port")


def _without_values(error: Exception, settings: _Settings) -> str:
    """The first words of a complaint about a setting. What follows them may quote a key."""
    text = re.sub(r"^(\w[\w ]* error: )+", "", str(error))
    for name, value in sorted(settings, key=lambda it: -len(it[1])):  # one value may hold another
        text = text.replace(f'"{value}"', name).replace(f" {value}:", f" {name}:")
    return re.split(r"[^\w -]", text)[0].strip() or type(error).__name__


def _http_options(start: str) -> dict[str, str]:
    """obstore reads these variables itself, but forgets them all once it is given any option."""
    return {option: value for option in _HTTP_OPTIONS if (value := os.environ.get(start + option.upper()))}


@functools.lru_cache(maxsize=8)
def _clients(scheme: str, bucket: str, _settings: object) -> Clients:
    from obstore import store

    if scheme != "s3":
        http = _TIMEOUTS | _http_options(STORE_VARIABLES[f"{scheme}://"])
        return Clients(store.from_url(f"{scheme}://{bucket}", client_options=http, retry_config=_RETRIES))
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
