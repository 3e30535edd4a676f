"""What a recipe's `backbone` names. Nothing here loads a model."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from factory.backbones import FAMILIES
from factory.entries import digest, file_digest
from factory.errors import choices


@dataclass(frozen=True)
class Size:
    """What a plan needs to know before any download. Parameters are in millions."""

    layers: int
    hidden: int
    layer_parameters: float  # the mean over layers
    active_layer_parameters: float  # those that one token uses
    other_parameters: float  # embeddings and towers
    attention_width: float  # heads times head size, as a mean in which only full attention counts
    tower_gflop_per_s: float  # of stimulus
    audio_tokens_per_s: float
    video_tokens_per_s: float
    download_gb: float
    working_vectors: float = 64  # of the hidden size, for each token, in a layer's backward pass

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name.endswith(("_per_s", "_gb")) or name == "attention_width"
            if value < 0 or not (value or may_be_zero):
                raise ValueError(f"{name} cannot be {value:g}.")

    @property
    def has_experts(self) -> bool:
        return self.active_layer_parameters < self.layer_parameters


@dataclass(frozen=True)
class BackboneSpec:
    family: str
    model: str  # a Hub id, or the absolute path of a folder
    revision: str | None = None
    vision_model: str | None = None  # for a family whose towers are separate models
    audio_model: str | None = None
    name: str = ""
    size: Size | None = None
    weights_seed: int | None = None  # A recipe sets it, for random weights in place of the model's.
    # A finished member sets it unless it was trained in bfloat16, so that it is not rounded anew.
    float32_on_cpu: bool = field(default=False, compare=False)
    unit_key_norms: bool = False  # Version 0.1.0 left a random Gemma's `k_norm` at 1.

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"there is no family {self.family}. {choices(self.family, FAMILIES)}")
        if {bool(self.vision_model), bool(self.audio_model)} != {self.family == "assembled"}:
            raise ValueError(
                "the family assembled, and no other, needs vision_model and audio_model."
            )

    @property
    def reads_media(self) -> bool:
        return self.family != "causal_lm"

    @property
    def is_pretrained(self) -> bool:
        return self.weights_seed is None

    @property
    def has_scaled_key_norms(self) -> bool:
        """Whether it is a random Gemma whose `k_norm` is made as small as a trained one's."""
        is_gemma = self.family in ("gemma4", "gemma4_unified")
        return is_gemma and not self.is_pretrained and not self.unit_key_norms

    @property
    def label(self) -> str:
        return self.name if self.is_pretrained else f"{self.name}-random"

    @property
    def download_gb(self) -> float | None:
        return self.size.download_gb * self.is_pretrained if self.size else None

    @property
    def sources(self) -> dict[str, str | None]:
        """Each model that it is made of, with its revision."""
        towers = filter(None, [self.vision_model, self.audio_model])
        return {self.model: self.revision} | dict.fromkeys(towers)

    @cached_property
    def id(self) -> str:
        models = [_identify(*source, self.is_pretrained) for source in self.sources.items()]
        if not self.is_pretrained:
            models.append(self.weights_seed)
        if self.has_scaled_key_norms:
            models.append("scaled k_norm")
        return digest(self.family, *models)


def _identify(model: str, revision: str | None, weights: bool) -> object:
    """A folder is known by its content, so that moving it changes no member."""
    folder = Path(model)
    if not (folder.is_absolute() and folder.is_dir()):
        return model, revision
    suffixes = (".json", ".safetensors") if weights else (".json",)
    files = (path for path in folder.iterdir() if path.suffix in suffixes)
    return {path.name: file_digest(path) for path in files}
