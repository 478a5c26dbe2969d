"""Fetches a checkpoint into the Hugging Face cache, the small files first. Runs in the exporter's process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from onnx_qmoe.errors import InputError, QMoEError
from onnx_qmoe.exporting.checkpoint import CARD, CONFIG, SMALL_FILES, Checkpoint, is_own_licence
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.text import first_line

_AT_ONCE = 8
_MOST_SECONDS = 20  # for the first answer


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except QMoEError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated; accept its terms at https://huggingface.co/{name}, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{name} is neither a folder here nor a model that the Hugging Face Hub shows you; check the name, "
            "or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # each of its HTTP libraries has errors of its own
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise InputError(
                f"the Hugging Face Hub denies access to {name} (HTTP {status}); if it is gated or private, get access "
                "and run `hf auth login`"
            ) from None
        raise InputError(f"cannot download {name}: {first_line(cause, 160)}; run again to continue") from None


def _listing(name: str) -> list[str] | None:
    """None if there is no answer and the cache has to do. It is asked once, where a download would try again."""
    try:
        return [file.rfilename for file in huggingface_hub.model_info(name, timeout=_MOST_SECONDS).siblings or ()]
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(huggingface_hub.try_to_load_from_cache(name, CONFIG), str):
            return None
        if status is not None and status < 500:
            raise
        raise InputError(
            f"cannot reach the Hugging Face Hub, and {name} is not in its cache ({first_line(error, 100)}); "
            "check the network, or name a local checkpoint"
        ) from None


def find(name: str) -> Checkpoint:
    """With everything but the weights."""
    with _explained(name), ThreadPoolExecutor(_AT_ONCE) as pool:
        listing = _listing(name)
        if listing is not None and CONFIG not in listing:
            holds = "holds GGUF files" if any(file.endswith(".gguf") for file in listing) else f"has no {CONFIG}"
            raise InputError(f"{name} {holds}; name the transformers checkpoint that it was made from")
        folder = Path(huggingface_hub.hf_hub_download(name, CONFIG, local_files_only=listing is None)).parent
        checkpoint = Checkpoint(name, folder, name, offered=listing or ())
        checkpoint.require_float_experts()
        fetch = functools.partial(huggingface_hub.hf_hub_download, name, revision=folder.name)
        small = [file for file in listing or () if file in SMALL_FILES or file.endswith(".safetensors.index.json")]
        list(pool.map(fetch, {*small, *filter(is_own_licence, listing or ())}))
        checkpoint.absent = [file for file in checkpoint.weight_files() if not (folder / file).is_file()]
        for file in checkpoint.absent:
            if listing is None:
                raise InputError(f"the Hugging Face Hub does not give {name}, and its cache lacks {file}")
            if file not in listing:
                raise checkpoint.no_weights(file)
        sizes = pool.map(lambda file: fetch(file, dry_run=True).file_size, checkpoint.absent)
        checkpoint.sizes = dict(zip(checkpoint.absent, sizes, strict=True))
    for file in set(checkpoint.weight_files()) - set(checkpoint.absent):
        checkpoint.sizes[file] = (folder / file).stat().st_size
    return checkpoint


def download(checkpoint: Checkpoint, progress: ProgressCallback) -> None:
    phase = Phase(progress, "downloading", checkpoint.absent_bytes, "B")

    class Counter(tqdm):  # type: ignore[misc]
        def update(self, n: float | None = 1) -> None:
            if n:
                phase.advance(int(n))

    def fetch(file: str) -> None:
        huggingface_hub.hf_hub_download(checkpoint.label, file, revision=checkpoint.folder.name, tqdm_class=Counter)

    with _explained(checkpoint.label), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(fetch, checkpoint.absent))


def front_matter(checkpoint: Checkpoint) -> dict[str, Any]:
    """Of its model card."""
    with contextlib.suppress(Exception):  # no card, or one that is no YAML
        text = (checkpoint.folder / CARD).read_text(encoding="utf-8-sig", errors="replace")
        data = huggingface_hub.RepoCard(text, ignore_metadata_errors=True).data.to_dict()
        return {key: value for key, value in data.items() if isinstance(value, (str, list))}
    return {}
