"""Download a pool's backbones ahead of time, for nodes that cannot reach the Hub."""

from factory.backbones.hub import model_folder, named_errors, require_access, require_room
from factory.bars import with_progress
from factory.errors import InputError
from factory.pool.grids import NO_OVERRIDES, Overrides, read_pool


def fetch(pool: str, overrides: Overrides = NO_OVERRIDES) -> list[str]:
    """The models, which are now all in the Hub's local cache."""
    specs = dict.fromkeys(member.backbone for member in read_pool(pool, overrides))
    for spec in specs:
        require_access(spec)
    require_room(specs)
    sources = dict.fromkeys(source for spec in specs for source in spec.sources.items())
    weighted = {model for spec in specs if spec.is_pretrained for model in spec.sources}
    for model, revision in with_progress("Fetching", sources):
        with named_errors(model):
            folder = model_folder(model, revision, weights=model in weighted)
        if model in weighted and not any(folder.glob("*.safetensors")):
            raise InputError(
                f"{model} has no weights in safetensors files, and pickled ones are never loaded. "
                "Convert it, or choose another model."
            )
    return [model for model, _ in sources]
