"""Requests to the hub and its CDN, through huggingface_hub's client. Only the hub is sent the token."""

from __future__ import annotations

import logging
import threading
from contextlib import closing
from contextvars import ContextVar
from typing import Any
from urllib.parse import urljoin, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ckptconv.storage.hub_failures import BadStatus

Response = Any  # the client's, with its body unread
_MOST_REDIRECTS = 10
_MOST_FAILURES = 16  # in a row, at one address. The hub may then sign for a server that is up
_REDIRECTS = (301, 302, 303, 307, 308)

# These log each request's address, or each answer's headers, and a signed address is as good as a token.
_is_ours: ContextVar[bool] = ContextVar("is_ours", default=False)
_CORES = (f"{core}.{protocol}" for core in ("httpcore", "httpcore2") for protocol in ("http11", "http2"))
for _name in ("httpx", "httpx2", "huggingface_hub.utils._http", *_CORES):
    logging.getLogger(_name).addFilter(lambda _: not _is_ours.get())


def _is_on_hub(url: str) -> bool:
    theirs, hub = urlsplit(url), urlsplit(constants.ENDPOINT)
    return theirs.netloc.lower() == hub.netloc.lower() and theirs.scheme in (hub.scheme, "https")


def _send(url: str, headers: dict[str, str]) -> Response:
    """One request. It raises unless the answer is a success or a redirect."""
    client, is_on_hub = huggingface_hub.get_session(), _is_on_hub(url)
    headers = build_hf_headers(token=None if is_on_hub else False) | headers
    token = _is_ours.set(True)
    try:
        request = client.build_request("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        response = client.send(request, stream=True, follow_redirects=False)
    finally:
        _is_ours.reset(token)
    if response.is_success:
        return response
    if response.status_code in _REDIRECTS and "Location" in response.headers:
        with closing(response):
            response.read()  # so that the connection can be used again
        return response
    response.close()
    raise BadStatus(response.status_code, response.headers, is_from_cdn=not is_on_hub)


class TooManyRedirects(Exception):
    pass


def get(url: str) -> Response:
    for _ in range(_MOST_REDIRECTS):
        response = _send(url, {})
        if response.is_success:
            return response
        url = urljoin(url, response.headers["Location"])
    raise TooManyRedirects


class Address:
    """Where one file's bytes are, for any number of threads.

    The hub limits the rate of /resolve/ requests, so the signed address that one leads to is used until it is refused.
    That needs no clock, and no knowledge of how each CDN writes the time of expiry.
    """

    def __init__(self, repository: str, commit: str, name: str) -> None:
        self._file, self._lock = (repository, commit, name), threading.Lock()
        self._url: str | None = None
        self._was_signed, self._failures = False, 0
        self.linked_etag = ""  # what the hub said of the file as it redirected

    @property
    def _resolver(self) -> str:
        """Made when it is used, because a worker may unpickle a file before it is told the endpoint."""
        repository, commit, name = self._file
        return huggingface_hub.hf_hub_url(repository, name, revision=commit)

    def open(self, first: int, last: int) -> Response:
        """The answer to a request for those bytes."""
        if known := self._url:
            try:
                return self._follow(known, first, last)
            except BadStatus as error:
                if not error.refuses_address:
                    raise
        with self._lock:  # so that one thread resolves for all
            if not (known := self._url):
                return self._follow(self._resolver, first, last)
        return self._follow(known, first, last)

    def _follow(self, url: str, first: int, last: int) -> Response:
        for _ in range(_MOST_REDIRECTS):
            # A server may send the bytes at once, so it is told the range. But it may then sign for that range alone.
            needs_range = url != self._resolver or not self._was_signed
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={first}-{last}"} if needs_range else {})
            try:
                response = _send(url, headers)
            except Exception as error:
                self._failures += 1
                is_refused = isinstance(error, BadStatus) and error.refuses_address
                if self._url == url and (is_refused or self._failures >= _MOST_FAILURES):
                    self._url, self._failures = None, 0
                raise
            if response.is_success:
                self._failures = 0
                if url == self._resolver:
                    self._url, self._was_signed = url, False
                return response
            self.linked_etag = response.headers.get("X-Linked-Etag", self.linked_etag)
            self._url = url = urljoin(url, response.headers["Location"])
            self._was_signed = not _is_on_hub(url)
        raise TooManyRedirects
