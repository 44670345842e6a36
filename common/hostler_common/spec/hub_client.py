"""Talks to the model hub at HF_ENDPOINT, with this process's own HF_TOKEN. Blocking.

Failures are Unavailable if another try may work, OverLimit if one may after a wait, Forbidden if another
token may, and else BadRequest.
"""

import io
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice, takewhile
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httpx2
import msgspec

from hostler_common import __version__
from hostler_common.errors import BadRequest, Forbidden, OverLimit, RequestError, Unavailable
from hostler_common.sizes import MB
from hostler_common.spec.file_choice import choose_files
from hostler_common.spec.gguf import CutShort, Header, parse_header
from hostler_common.spec.hub import HubFile, Pin, Reference

T = TypeVar("T")

DEFAULT_ENDPOINT = "https://huggingface.co"
MAX_LISTING_BYTES = 32 * MB
MAX_LISTING_PAGES = 100
LISTING_IN_TIMEOUTS = 4  # a whole listing may take this many times the timeout of one read
# A header does not state its size, so it is read in steps.
HEADER_STEPS = (MB // 4, 4 * MB, 16 * MB, 64 * MB)
MAX_RETRY_SECONDS = 3600  # after a 429
# A CDN gives each connection only part of a fast link.
CONNECTIONS = 8
PART_BYTES = 8 * MB
MIN_BYTES_IN_PARTS = 4 * PART_BYTES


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
        """Waits out a rate limit, if that ends within the time that a listing may take."""
        deadline = time.monotonic() + LISTING_IN_TIMEOUTS * self._timeout
        while True:
            try:
                return self._resolve(reference, deadline)
            except OverLimit as error:
                if time.monotonic() + error.retry_after + self._timeout > deadline:
                    raise
                time.sleep(error.retry_after)

    def _resolve(self, reference: Reference, deadline: float) -> Pin:
        name = reference.repository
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
            return choose_files(reference, commit, listing, partial(self._header, name, commit, deadline))
        except ValueError as error:
            raise BadRequest(str(error)) from None

    @contextmanager
    def fetch(self, pin: Pin, file: HubFile, offset: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Gives the offset at which the bytes really begin, which is 0 if the hub does not resume."""
        end = offset + PART_BYTES if file.size - offset >= MIN_BYTES_IN_PARTS else None
        with self._fetch(pin.repository, pin.commit, file, offset, end) as (start, response):
            if end is None or response.status_code != 206:
                yield start, response.iter_bytes()
                return
            given_up, pool = threading.Event(), ThreadPoolExecutor(CONNECTIONS - 1, "download")
            fetch_part = partial(self._fetch_part, pin, file, response.request, given_up)
            parts = (pool.submit(fetch_part, each) for each in range(end, file.size, PART_BYTES))
            try:
                yield start, _in_order(self._part_of(response, file, start), parts)
            finally:
                given_up.set()
                pool.shutdown(wait=False, cancel_futures=True)

    def _fetch_part(
        self, pin: Pin, file: HubFile, first: httpx2.Request, given_up: threading.Event, start: int
    ) -> list[bytes]:
        """Asks where the first part's request ended, with its headers, as the hub limits its redirects."""
        headers = first.headers.copy()
        headers["Range"] = f"bytes={start}-{min(start + PART_BYTES, file.size) - 1}"
        request = httpx2.Request("GET", first.url, headers=headers, extensions=first.extensions)
        with self._translated(), closing(self._http.send(request, stream=True)) as response:
            if response.status_code in (401, 403):
                raise Unavailable(f"the address that {self._name} gave for {file.path} has expired")
            self._require_success(response, pin.repository)
            return list(takewhile(lambda _: not given_up.is_set(), self._part_of(response, file, start)))

    def _part_of(self, response: httpx2.Response, file: HubFile, start: int) -> Iterator[bytes]:
        left = min(PART_BYTES, file.size - start)
        if response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            for chunk in response.iter_bytes():
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
        if left:
            raise Unavailable(f"{self._name} sent another part of {file.path} than was asked for")

    def _header(self, repository: str, commit: str, deadline: float, file: HubFile) -> Header | None:
        data = bytearray()
        for size in (min(step, file.size) for step in HEADER_STEPS):
            if size <= len(data):
                break
            with self._fetch(repository, commit, file, len(data), size) as (start, response):
                del data[start:]
                for chunk in response.iter_bytes():
                    data += chunk
                    self._require_time(deadline, repository)
                    if len(data) >= size:  # A mirror may ignore the range.
                        break
            try:
                return parse_header(io.BytesIO(data), file.size)
            except CutShort:
                continue
            except ValueError:
                break
        return None

    @contextmanager
    def _fetch(
        self, repository: str, commit: str, file: HubFile, offset: int, end: int | None = None
    ) -> Iterator[tuple[int, httpx2.Response]]:
        url = f"{self._endpoint}/{repository}/resolve/{quote(commit, safe='')}/{quote(file.path)}"
        # The hub answers 400 for a very large file unless a range is asked for, even one from 0.
        headers = {"Range": f"bytes={offset}-{'' if end is None else end - 1}"}
        with self._translated(), self._http.stream("GET", url, headers=headers) as response:
            self._require_success(response, repository)
            start = offset if response.status_code == 206 else 0
            if start and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Unavailable(f"{self._name} sent another part of {file.path} than was asked for")
            yield start, response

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
                self._require_time(deadline, repository)
            return body, response.links.get("next", {}).get("url", "")

    def _require_time(self, deadline: float, repository: str) -> None:
        if time.monotonic() > deadline:
            raise Unavailable(f"{self._name} is too slow to list {repository} (limits.hub_timeout)")

    def _decoded(self, body: bytearray, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError):
            raise Unavailable(f"{self._name} sent no listing; check HF_ENDPOINT and any proxy") from None

    def _require_success(self, response: httpx2.Response, repository: str) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if status in (200, 206):
            return
        if status == 429 and (seconds := _seconds_to_wait(response.headers)):
            remedy = "" if self._token else "; with HF_TOKEN set, the limit is higher"
            message = f"{self._name} has had too many requests, and asks to wait {seconds} s{remedy}"
            raise OverLimit(message, retry_after=seconds)
        if status == 401 and self._token and code != "RepoNotFound":  # A good token without access gets 403.
            raise Forbidden(
                f"{self._name} does not accept HF_TOKEN, which is wrong or has expired; replace it"
            )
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


def _in_order(first: Iterator[bytes], later: Iterator[Future[list[bytes]]]) -> Iterator[bytes]:
    """Taking a part from `later` starts it. So only a few are held, and the file grows from its start."""
    started = deque(islice(later, CONNECTIONS - 1))
    yield from first
    while started:
        chunks = started.popleft().result()
        started.extend(islice(later, 1))
        yield from chunks


def _seconds_to_wait(headers: httpx2.Headers) -> int:
    """Reads a `RateLimit` such as `"resolvers";r=0;t=55`, or else a `Retry-After`. With neither, it is 0."""
    found = re.search(r";\s*t\s*=\s*(\d{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return min(max(int(found[1]), 1), MAX_RETRY_SECONDS) if found else 0


def resolve(reference: Reference, timeout: float) -> Pin:
    with Hub(timeout) as hub:
        return hub.resolve(reference)
