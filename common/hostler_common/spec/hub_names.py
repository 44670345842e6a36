"""The ways in which people name weights on the model hub, and the `hf:` name that each means. No I/O."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

# As in Q4_K_M, UD-IQ2_XXS, BF16 and MXFP4. Its group is the width in bits.
QUANT = r"(?:UD-)?(?:[IT]?Q|B?FP?|MXFP|NVFP)(\d{1,2})(?:_[A-Z0-9]{1,3})*"

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"({_REPOSITORY})/(tree|blob|resolve)/((?:refs/\w+/)?[^/]+)(?:/(.*))?")
# A GGUF means itself, and any of the others means its repository.
_KNOWN_FILE = re.compile(r".*\.gguf|[^/]*\.(safetensors|json|md)", re.IGNORECASE)
_WITH_QUANT = re.compile(rf"{_REPOSITORY}(?:@[^:]+)?:{QUANT}(?:@.+)?", re.IGNORECASE)
_ALONE = re.compile(rf"{_REPOSITORY}(?<!\.gguf)(?:[:@].+)?", re.IGNORECASE)


def names_hub(location: str) -> bool:
    return location.strip().lower().startswith("hf:")


def as_hub_name(typed: str, *, may_be_path: bool = True, keeps_file_urls: bool = False) -> str:
    """Returns the `hf:` name for an address or a name that was copied from the hub, and else the text.

    A bare `ORG/REPO` counts only where it cannot be a path. `keeps_file_urls` is for a file whose engine
    takes the address of a file as it is.
    """
    text = typed.strip()
    if _WITH_QUANT.fullmatch(text) or (not may_be_path and not _HOST.match(text) and _ALONE.fullmatch(text)):
        return f"hf:{text}"
    if not (host := _HOST.match(text)):
        return typed
    address = urlsplit("//hub/" + text[host.end() :])
    path = unquote(address.path).strip("/")
    page = _PAGE.fullmatch(path)
    repository, view, revision, inside = page.groups("") if page else (path, "tree", "main", "")
    if view != "tree" and "://" in host[0] and (keeps_file_urls or not _KNOWN_FILE.fullmatch(inside)):
        return typed
    inside = parse_qs(address.query).get("show_file_info", [inside])[0]
    name = f"hf:{repository}" if revision == "main" else f"hf:{repository}@{revision}"
    is_choice = inside and (view == "tree" or inside.lower().endswith(".gguf"))
    return f"{name}:{inside}" if is_choice else name
