"""Decides what becomes of a declaration's row when an admin applies a document. No I/O."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import msgspec
from msgspec.structs import replace

from hostler_common.errors import BadRequest, ConfigError
from hostler_common.spec.document import FOR_DECLARATIONS, Document, document_of
from hostler_common.spec.hub import DownloadTarget, Pin, Reference
from hostler_common.spec.hub_names import names_hub
from hostler_common.spec.versions import Version
from hostler_master.store.declarations import Declaration

MAX_DOCUMENT_BYTES = 64 * 1024


def checked_document(values: dict[str, Any]) -> Document:
    """Validates the body of a declaration. Raises BadRequest."""
    try:
        if len(msgspec.json.encode(values)) > MAX_DOCUMENT_BYTES:
            raise BadRequest(f"a declaration may have up to {MAX_DOCUMENT_BYTES // 1024} KiB")
        document = document_of(document_of(values, "").with_hub_name(may_be_path=False).given, "")
    except ConfigError as error:
        raise BadRequest("; ".join(map(str, error.problems[:20]))) from None
    weights = document.to_spec("", Path()).weights.model
    is_absolute = PurePosixPath(weights).is_absolute() or PureWindowsPath(weights).is_absolute()
    if weights and not (is_absolute or names_hub(weights) or re.match(r"(?i)https?://|~", weights)):
        raise BadRequest("weights: must be hf:ORG/REPO, a URL, or a full path that each node has")
    return document


def pinned_as_before(row: Declaration, reference: Reference) -> DownloadTarget:
    """Keeps the stored commit while `weights` is unchanged, so that no other edit brings in new bytes.

    Returns the stored pin, or what is left to resolve.
    """
    for version in filter(None, (row.wanted, row.stable)):
        with suppress(ConfigError):  # a later release may have stored it
            stored = document_of(version.document, "").reference
            if (
                version.pin
                and version.pin.is_for(reference)
                and stored
                and stored.weights == reference.weights
            ):
                return version.pin if stored == reference else replace(reference, revision=version.pin.commit)
    return reference


def applied(
    row: Declaration, revision: int, *, document: Document, pin: Pin | None, now: float, has_replicas: bool
) -> Declaration:
    """Returns the row after a document has been applied.

    Without `has_replicas` no node has ever offered it, so there is no version to go back to.
    """
    version = _version(document, pin, now)
    # The same content stays the same version. Only its commit may be newer, with no file changed.
    earlier = next((each for each in (row.wanted, row.stable) if each and each.id == version.id), None)
    version = replace(version, created=earlier.created) if earlier else version
    stable = row.stable if has_replicas and row.stable and row.stable.id != version.id else version
    goes_on = row.wanted is not None and row.wanted.id == version.id and not row.failure
    return replace(
        row if goes_on else replace(row, is_proven=False, turn="", spare=""),
        applied=revision,
        wanted=version,
        stable=stable,
        failure="",
        nodes=document.nodes,
        replicas=document.replicas,
        is_moving=row.wanted is not None and (row.is_moving or row.nodes != document.nodes),
    )


def _version(document: Document, pin: Pin | None, now: float) -> Version:
    # Without defaults, so that an empty `args` neither starts a rollout nor needs `from_master: any`.
    defaults = Document()
    values = {
        key: value
        for key, value in document.given.items()
        if key not in FOR_DECLARATIONS and (value != getattr(defaults, key) or key in document.placeholders)
    }
    content = msgspec.json.encode([values, pin.files if pin else None], order="sorted")
    return Version(hashlib.sha256(content).hexdigest()[:12], values, pin, int(now))
