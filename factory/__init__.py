"""Predict fMRI with a pool of small adapters on frozen models, and an honest ensemble.

prediction = factory.load("workspace").predict("film.mp4")
prediction.save("film.npz")
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from factory.errors import InputError
    from factory.predict.prediction import Prediction
    from factory.predict.predictor import Predictor, load

__all__ = ["InputError", "Prediction", "Predictor", "load"]

# Imported on first use, so that commands start quickly.
_MODULES = {
    "InputError": "errors",
    "Prediction": "predict.prediction",
    "Predictor": "predict.predictor",
    "load": "predict.predictor",
}

if not TYPE_CHECKING:  # which would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'factory' has no attribute {name!r}")
        return pkgutil.resolve_name(f"factory.{_MODULES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
