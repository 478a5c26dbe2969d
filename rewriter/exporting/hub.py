"""Fetches a checkpoint into the Hugging Face cache, the small files first. Runs in the exporter's process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, utils
from tqdm import tqdm

from onnx_qmoe.errors import InputError, QMoEError
from onnx_qmoe.exporting.checkpoint import ADAPTER_CONFIG, CARD, CONFIG, Checkpoint, goes_with_the_weights
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.text import first_line

_AT_ONCE = 8
_MOST_SECONDS, _RETRIES = 20, 3  # of the first question
_CONFIGS = (CONFIG, ADAPTER_CONFIG)


def _explanation(name: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms at https://huggingface.co/{name}, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision '{revision}'; name a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder here nor a model that the Hugging Face Hub shows you; check the name, "
            "or run `hf auth login` if it is private"
        )
    if status == 401:
        return "the Hugging Face Hub rejects your token (HTTP 401); check HF_TOKEN, or run `hf auth login`"
    if status == 403:
        return f"the Hugging Face Hub denies access to {name} (HTTP 403); get access, with a token that may read it"
    if status == 429:
        return "the Hugging Face Hub limits your rate of requests (HTTP 429); run again later, or `hf auth login`"
    if status is not None and status >= 500:
        return f"the Hugging Face Hub is unavailable (HTTP {status}); run again later, to continue"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set, and the cache does not have all of {name}"
    if status is None and not (isinstance(error, OSError) and error.filename):
        return (
            f"cannot reach the Hugging Face Hub, and its cache does not have all of {name} ({first_line(error, 100)}); "
            "check the network, and run again to continue"
        )
    return f"cannot download {name}: {first_line(error, 160)}; run again to continue"


@contextlib.contextmanager
def _explained(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except QMoEError:
        raise
    except Exception as error:  # each of its HTTP libraries has errors of its own
        raise InputError(_explanation(name, revision, error)) from None


def _listing(name: str, revision: str | None) -> list[str]:
    """Asks as the client's downloads do, which try again after a timeout, a rate limit or a server's error."""
    address = f"{constants.ENDPOINT}/api/models/{name}"
    if revision is not None:
        address += f"/revision/{quote(revision, safe='')}"
    headers = utils.build_hf_headers()
    response = utils.http_backoff("GET", address, headers=headers, timeout=_MOST_SECONDS, max_retries=_RETRIES)
    utils.hf_raise_for_status(response)
    return [file["rfilename"] for file in response.json().get("siblings") or ()]


def _cached(name: str, revision: str | None) -> Checkpoint | None:
    """Returns the cache's copy, if that has all its weights."""
    for config in _CONFIGS:
        file = huggingface_hub.try_to_load_from_cache(name, config, revision=revision)
        if isinstance(file, str):
            found = Checkpoint(name, Path(file).parent, name, is_adapter=config == ADAPTER_CONFIG)
            if all(map(found.offers, found.weight_files())):
                return dataclasses.replace(found, is_adapter=False)
    return None


def find(name: str, revision: str | None) -> Checkpoint:
    """Fetches all but the weights, from one commit. Where the Hub fails, a whole copy in the cache serves."""
    with _explained(name, revision), ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            listing = _listing(name, revision)
        except Exception:
            cached = _cached(name, revision)
            if cached is None:
                raise
            return cached
        config = next(filter(listing.__contains__, _CONFIGS), None)
        if config is None:
            holds = "holds GGUF files" if any(file.endswith(".gguf") for file in listing) else f"has no {CONFIG}"
            raise InputError(f"{name} {holds}; name the transformers checkpoint that it was made from")
        folder = Path(huggingface_hub.hf_hub_download(name, config, revision=revision)).parent
        fetch = functools.partial(huggingface_hub.hf_hub_download, name, revision=folder.name)
        list(pool.map(fetch, filter(goes_with_the_weights, listing)))
    return Checkpoint(name, folder, name, offered=listing)


def with_sizes(checkpoint: Checkpoint) -> Checkpoint:
    """Finds which of the weights' files are still to be downloaded, and the sizes of all."""
    files, folder = checkpoint.weight_files(), checkpoint.folder
    absent = [file for file in files if not (folder / file).is_file()]
    for file in [file for file in absent if file not in checkpoint.offered]:
        raise checkpoint.no_weights(file)

    def size_of(file: str) -> int:
        if file not in absent:
            return (folder / file).stat().st_size
        return huggingface_hub.hf_hub_download(checkpoint.label, file, revision=folder.name, dry_run=True).file_size

    with _explained(checkpoint.label), ThreadPoolExecutor(_AT_ONCE) as pool:
        sizes = dict(zip(files, pool.map(size_of, files), strict=True))
    return dataclasses.replace(checkpoint, sizes=sizes, absent=absent)


def download(checkpoint: Checkpoint, progress: ProgressCallback) -> None:
    phase = Phase(progress, "downloading", checkpoint.absent_bytes, "B")

    class Counter(tqdm):  # type: ignore[misc]
        def update(self, n: float | None = 1) -> None:
            if n:
                phase.advance(int(n))

        def update_transfer(self, _: object) -> None:
            """With this, Xet reports the bytes on the wire here, and not as a second bar."""

        set_transfer_postfix_str = staticmethod(lambda *_, **__: None)

    for part in checkpoint.parts:
        fetch = functools.partial(
            huggingface_hub.hf_hub_download, part.label, revision=part.folder.name, tqdm_class=Counter
        )
        with _explained(part.label), ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(fetch, part.absent))


def front_matter(checkpoint: Checkpoint) -> dict[str, Any]:
    """Of its model card."""
    with contextlib.suppress(Exception):  # no card, or one that is no YAML
        text = (checkpoint.folder / CARD).read_text(encoding="utf-8-sig", errors="replace")
        data = huggingface_hub.RepoCard(text, ignore_metadata_errors=True).data.to_dict()
        return {key: value for key, value in data.items() if isinstance(value, (str, list))}
    return {}
