"""Talks to the model hub at HF_ENDPOINT, with this process's own HF_TOKEN. Blocking.

Failures are Unavailable if another try may work, Forbidden if another token may, and else BadRequest.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httpx2
import msgspec

from hostler_common import __version__
from hostler_common.errors import BadRequest, Forbidden, RequestError, Unavailable
from hostler_common.sizes import MB
from hostler_common.spec.hub import HubFile, Pin, Reference, choose_files

T = TypeVar("T")

DEFAULT_ENDPOINT = "https://huggingface.co"
MAX_LISTING_BYTES = 32 * MB
MAX_LISTING_PAGES = 100
LISTING_IN_TIMEOUTS = 4  # a whole listing may take this many times the timeout of one read


class _Revision(msgspec.Struct):
    sha: str


class _LargeFile(msgspec.Struct):
    oid: str


class _Entry(msgspec.Struct):
    path: str
    type: str = "file"
    size: int = 0
    oid: str = ""
    lfs: _LargeFile | None = None


class Hub:
    """Owns one pool of connections, for a `with` block."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._endpoint = (os.environ.get("HF_ENDPOINT", "").strip() or DEFAULT_ENDPOINT).rstrip("/")
        self._token = os.environ.get("HF_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise Forbidden("HF_TOKEN must be printable ASCII with no spaces; copy it again")
        # httpx2 drops the Authorization header when a redirect leads to another host.
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            self._http = httpx2.Client(
                headers={**headers, "User-Agent": f"hostler/{__version__}", "Accept-Encoding": "identity"},
                timeout=timeout,
                follow_redirects=True,
            )
        except (OSError, ImportError, ValueError, httpx2.InvalidURL):  # it may quote a proxy's password
            raise Unavailable(
                f"cannot use {self._name}; check the proxy variables and SSL_CERT_FILE"
            ) from None

    def __enter__(self) -> "Hub":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def resolve(self, reference: Reference) -> Pin:
        name, deadline = reference.repository, time.monotonic() + LISTING_IN_TIMEOUTS * self._timeout
        revision = f"/api/models/{name}/revision/{quote(reference.revision, safe='')}"
        commit = self._decoded(self._read(revision, name, MAX_LISTING_BYTES, deadline)[0], _Revision).sha
        listing = [
            HubFile(entry.path, entry.size, entry.lfs.oid if entry.lfs else entry.oid)
            for entry in self._entries(name, commit, deadline)
            if entry.type == "file"
        ]
        if any(file.hash.startswith("*") for file in listing):  # masked, for a caller without access
            raise self._denied(f"{name} is gated")
        try:
            return choose_files(reference, commit, listing)
        except ValueError as error:
            raise BadRequest(str(error)) from None

    @contextmanager
    def fetch(self, pin: Pin, file: HubFile, offset: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Gives the offset at which the bytes really begin, which is 0 if the hub does not resume."""
        url = f"{self._endpoint}/{pin.repository}/resolve/{pin.commit}/{quote(file.path)}"
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with self._translated(), self._http.stream("GET", url, headers=headers) as response:
            self._require_success(response, pin.repository)
            start = offset if response.status_code == 206 else 0
            if start and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Unavailable(f"{self._name} sent another part of {file.path} than was asked for")
            yield start, response.iter_bytes()

    @property
    def _name(self) -> str:
        """The hub as messages name it, without any login that HF_ENDPOINT holds."""
        return "the hub at " + self._endpoint.rpartition("//")[2].rpartition("@")[2]

    def _entries(self, repository: str, commit: str, deadline: float) -> Iterator[_Entry]:
        query, room = "recursive=true&expand=false", MAX_LISTING_BYTES
        for _ in range(MAX_LISTING_PAGES):
            path = f"/api/models/{repository}/tree/{quote(commit, safe='')}?{query}"
            body, next_page = self._read(path, repository, room, deadline)
            yield from self._decoded(body, list[_Entry])
            # Only the link's query is used, as the token must not follow it to another host.
            query, room = urlsplit(next_page).query, room - len(body)
            if not query:
                return
        raise BadRequest(f"the listing of {repository} has more than {MAX_LISTING_PAGES} pages")

    def _read(self, path: str, repository: str, limit: int, deadline: float) -> tuple[bytearray, str]:
        """Returns the body, and the URL of the next page."""
        body = bytearray()
        with self._translated(), self._http.stream("GET", self._endpoint + path) as response:
            self._require_success(response, repository)
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > limit:
                    raise BadRequest(f"the listing of {repository} is over {MAX_LISTING_BYTES // MB} MiB")
                if time.monotonic() > deadline:
                    raise Unavailable(f"{self._name} is too slow to list {repository} (limits.hub_timeout)")
            return body, response.links.get("next", {}).get("url", "")

    def _decoded(self, body: bytearray, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError):
            raise Unavailable(f"{self._name} sent no listing; check HF_ENDPOINT and any proxy") from None

    def _require_success(self, response: httpx2.Response, repository: str) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if status in (200, 206):
            return
        if code == "GatedRepo":
            raise self._denied(f"{repository} is gated")
        if code == "RevisionNotFound":
            raise BadRequest(f"{repository} has no such revision; correct what follows the @")
        if code == "EntryNotFound":
            raise BadRequest(f"{repository} no longer has a file of the pinned revision")
        if status in (401, 403, 404):  # the hub does not tell a private repository from a missing one
            raise self._denied(
                f"{self._name} has no {repository} to show; check the name, or if it is private"
            )
        raise Unavailable(f"{self._name} answered {status}")

    def _denied(self, cause: str) -> RequestError:
        account = (
            "give the account of HF_TOKEN" if self._token else "set HF_TOKEN on the node to a token with"
        )
        return Forbidden(f"{cause}: {account} access to it")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            raise Unavailable(
                f"{self._name} was silent for limits.hub_timeout ({self._timeout:g} s)"
            ) from None
        except (httpx2.UnsupportedProtocol, httpx2.InvalidURL, UnicodeError):
            raise Unavailable(
                f"cannot use {self._name}; set HF_ENDPOINT to a URL such as {DEFAULT_ENDPOINT}"
            ) from None
        except httpx2.HTTPError as error:
            raise Unavailable(f"the connection to {self._name} failed ({str(error)[:200]})") from None


def resolve(reference: Reference, timeout: float) -> Pin:
    with Hub(timeout) as hub:
        return hub.resolve(reference)
