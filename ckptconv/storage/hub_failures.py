"""What a failed request to the hub means: whether it may pass, how long to wait, and how to say it.

Nothing here shows an error's own text, which can hold a signed address, or a header with the token in it.
"""

from __future__ import annotations

import math
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.retrying import patiently

_LOG_IN = "accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
_AGAIN = "run the same command again; a conversion carries on where it stopped"
_CHECK_CONNECTION = f"check the connection and {_AGAIN}"
_ABSENT = "it does not exist, or is private", f"check the name; if it is private or gated, {_LOG_IN}"
_BY_ERROR_CODE = {
    "GatedRepo": ("the repository is gated", _LOG_IN),
    "RepoNotFound": _ABSENT,
    "RevisionNotFound": ("it has no such revision", "check what follows the @, and write a / in it as %2F"),
    "EntryNotFound": ("the repository has no such file or folder", "check the path, and the revision"),
    "EgressLimitReached": ("the account has reached its download limit", "see the account's billing page"),
}
_BY_ERROR_MESSAGE = {
    "Invalid credentials in Authorization header": ("the token is not valid", "run `hf auth login` or set HF_TOKEN"),
    "Access to this resource is disabled.": ("the repository is disabled", "see its page"),
}
_QUOTA = re.compile(r"\br\s*=\s*(\d+)\s*;\s*t\s*=\s*(\d+)")  # requests remaining, and seconds until there are more


class BadStatus(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], *, is_from_cdn: bool) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.headers, self.is_from_cdn = status, headers, is_from_cdn

    @property
    def is_busy(self) -> bool:
        return self.status in (408, 425, 429) or (self.status >= 500 and self.status not in (501, 505))

    @property
    def refuses_address(self) -> bool:
        """Each kind of store has a status of its own for an expired signature. A mirror may lead to another hub."""
        return self.is_from_cdn and self.status in (400, 401, 403, 404, 410) and not self.is_explained

    @property
    def is_explained(self) -> bool:
        return self.headers.get("X-Error-Code") in _BY_ERROR_CODE


class Explanation(NamedTuple):
    cause: str
    hint: str = _CHECK_CONNECTION


def is_any(error: BaseException, *names: str) -> bool:
    """By name, because the HTTP client differs between versions of huggingface_hub, and may be replaced."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_untrusted(error: Exception) -> bool:
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))


def may_pass(error: Exception) -> bool:
    if isinstance(error, BadStatus):
        return (error.is_busy and not error.is_explained) or error.refuses_address
    broken = "NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException", "EOFError", "SSLError"
    return is_any(error, *broken) and not _is_untrusted(error)


def asked_wait(error: Exception) -> float:
    if not isinstance(error, BadStatus):
        return 0.0
    quotas = _QUOTA.findall(error.headers.get("RateLimit", ""))
    waits = [float(seconds) for remaining, seconds in quotas if not remaining.strip("0")]
    return max(0.0, _seconds_until(error.headers.get("Retry-After", "0")), *waits)


def _seconds_until(when: str) -> float:
    try:
        seconds = float(when) if when[:1].isdigit() else parsedate_to_datetime(when).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0


def _explain_status(error: BadStatus) -> Explanation:
    status, headers = error.status, error.headers
    if error.refuses_address:
        cause = f"the hub's CDN refuses the address that the hub signed (HTTP {status})"
        return Explanation(cause, f"check that no proxy or firewall blocks the CDN, and {_AGAIN}")
    known = _BY_ERROR_CODE.get(headers.get("X-Error-Code", ""))
    if known := known or _BY_ERROR_MESSAGE.get(headers.get("X-Error-Message", "")):
        return Explanation(*known)
    server = "the hub's CDN" if error.is_from_cdn else "the hub"
    if status == 429:
        cause = f"{server} is limiting the rate of requests (HTTP 429)"
        return Explanation(cause, f"log in for a higher limit, or wait; then {_AGAIN}")
    if status == 403:
        cause = f"{server} refuses access (HTTP 403)"
        return Explanation(cause, "check that the token may read this repository, and that no proxy blocks the hub")
    return Explanation(*_ABSENT) if status in (401, 404) else Explanation(f"{server} answers HTTP {status}")


def explain(error: Exception) -> Explanation:
    if isinstance(error, BadStatus):
        return _explain_status(error)
    if _is_untrusted(error):
        return Explanation("the server's certificate is not trusted", "set SSL_CERT_FILE to that of any proxy")
    if is_any(error, "TimeoutException"):
        return Explanation("the server did not answer in time", f"{_CHECK_CONNECTION}; see HF_HUB_DOWNLOAD_TIMEOUT")
    if is_any(error, "ProxyError"):
        return Explanation("the proxy refuses the connection")
    if is_any(error, "RemoteProtocolError", "EOFError"):
        return Explanation("the connection was cut")
    if isinstance(error, UnicodeEncodeError):
        return Explanation("the token holds a character that no token has", "copy it again into HF_TOKEN")
    if isinstance(error, ValueError | LookupError | TypeError):
        return Explanation("the server's answer is not a hub's", "check HF_ENDPOINT and any proxy")
    for cause in _causes(error):
        if isinstance(cause, socket.gaierror):
            return Explanation("the server's name cannot be looked up")
        if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ssl.SSLError):
            return Explanation(f"the connection failed: {os.strerror(cause.errno)}")
    return Explanation(f"the request failed with {type(error).__name__}")


def asking[T](label: str, request: Callable[[], T], may_pass: Callable[[Exception], bool] = may_pass) -> T:
    """`patiently`, with any failure put into words."""

    def cause(error: Exception) -> str:
        return f"cannot read {label}: {explain(error).cause}"

    try:
        return patiently(request, may_pass, cause=cause, asked_wait=asked_wait)
    except (CkptconvError, CancelledError):
        raise
    except Exception as error:
        failure = refusal(Code.HUB_ERROR, label, cause(error), explain(error).hint)
    raise failure  # out here, it does not carry the error along
