import numpy as np
import pytest

from factory.cli import main
from factory.report.build import write_report
from tests.report.pools import BACKBONES, PARCELS, SUBJECTS, planted_pool, twins
from tests.support import ensemble_here


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """A workspace with no brain, whose every name is markup or worse, and its report."""
    folder = tmp_path_factory.mktemp("hostile")
    names = folder / "names.tsv"
    rows = (f"{name}\t{PARCELS[index % 2]}" for index, name in enumerate(PARCELS))
    names.write_text("\n".join(["name\tregion", *rows]))
    strength = np.array([0.2, 0.5, 1.0, 1.5, 0.7, np.nan])
    recipes = twins(BACKBONES, seeds=2) | {"../<i>s10": {"backbone": BACKBONES[0], "seed": 10}}
    workspace = planted_pool(folder, recipes, strength, 0.8, SUBJECTS, atlas={"names": str(names)})
    ensemble_here(workspace, select=4)
    assert not main(["analyze", "compare", "--by", "backbone", "--workspace", str(workspace.root)])
    return workspace, write_report(workspace, folder / "page.html")
