"""Where a backbone's files are. The Hub is contacted only if some are missing."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import auth_check, constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError

from factory.backbones.spec import BackboneSpec
from factory.errors import InputError

# People set a huge timeout to mean "never", but the Hub's HTTP client overflows beyond 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def model_folder(model: str, revision: str | None = None, weights: bool = True) -> Path:
    if Path(model).is_absolute() and not Path(model).is_dir():
        raise InputError(f"The model's folder {model} does not exist. Check the path.")
    return _on_disk(model, revision, weights) or _snapshot(model, revision, weights)


def require_access(spec: BackboneSpec) -> None:
    """Refuse a gated model that the user's token does not open."""
    for model, revision in spec.sources.items():
        try:
            if not _on_disk(model, revision, spec.is_pretrained):
                auth_check(model)
        except GatedRepoError:
            raise InputError(
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        except Exception:  # Workers may reach what this machine cannot, and they report the rest.
            continue


def require_room(
    specs: Iterable[BackboneSpec], others_gb: float = 0, others_in: Path | None = None
) -> None:
    """Refuse downloads that would overflow the cache's disk, with what else must go on it."""
    missing = [one for one in specs if not _on_disk(one.model, one.revision)]
    needed_gb = sum(spec.download_gb or 0 for spec in missing)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    disk = next(folder for folder in (cache, *cache.parents) if folder.exists())
    if needed_gb and others_in and others_in.stat().st_dev == disk.stat().st_dev:
        needed_gb += others_gb
    if needed_gb > (free_gb := shutil.disk_usage(disk).free / 1e9):
        raise InputError(
            f"With its downloads this pool needs about {needed_gb:.0f} GB on the disk of {cache}, "
            f"which has {free_gb:.0f} GB free. Point HF_HOME at a larger disk."
        )


@contextmanager
def named_errors(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, RepositoryNotFoundError):
            cause = "The Hub has no such model, or it is private. Check the id, or set HF_TOKEN."
        raise InputError(f"The model {model} could not be loaded. {cause}") from error


def _snapshot(model: str, revision: str | None, weights: bool, offline: bool = False) -> Path:
    # Neither pickled weights nor a checkpoint's own code.
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", *["*.safetensors"] * weights]
    return Path(
        snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns="*/*",
            local_files_only=offline,
        )
    )


def _on_disk(model: str, revision: str | None, weights: bool = True) -> Path | None:
    if Path(model).is_absolute():
        return Path(model)
    with suppress(FileNotFoundError):
        folder = _snapshot(model, revision, weights, offline=True)
        return folder if _is_whole(folder, weights) else None
    return None


def _is_whole(folder: Path, weights: bool) -> bool:
    """Other programs share the cache, and may have fetched only part of a model."""
    index = folder / "model.safetensors.index.json"
    shards = {"model.safetensors"} if weights else set()
    if weights and index.exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    present = {path.name for path in folder.iterdir()}
    readers = {"tokenizer_config.json", "preprocessor_config.json"}
    return {"config.json", *shards} <= present and bool(readers & present)
