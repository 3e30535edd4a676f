"""Time every command and the Python API, on a simulated study and on one ten times as large.

python -m benchmarks.commands [--grow episodes|rows|parcels|subjects] [--keep DIR] [WORD...]

The backbone is tiny, so that what shows is factory's own cost. Words pick some of the commands,
which with --keep go on from an earlier run.
"""

import argparse
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.markdown import markdown
from benchmarks.measure import measure
from factory.demo.simulate import Design, simulate
from factory.study.prepare import prepare
from tests.commands import factory
from tests.support import write_yaml
from tests.tiny import tiny_backbone

SMALL = Design(parcels=100, rows=60, training_episodes=5, validation_episodes=5, films=True)
GROWN = {
    "episodes": replace(SMALL, training_episodes=50, validation_episodes=50),
    "rows": replace(SMALL, rows=600),
    "parcels": replace(SMALL, parcels=1000),
    "subjects": replace(SMALL, subjects=40),
}
COMMANDS = """
    --help
    prepare study.yaml
    launch-pool pool.yaml --dry-run
    fetch pool.yaml
    screen space.yaml --trials 4 --replace
    launch-pool pool.yaml
    status
    ensemble --select 3
    score
    analyze compare --by adapter
    analyze noise-ceiling
    analyze residual
    analyze attribution --chunk-s 20
    analyze transfer --to other/workspace
    analyze new-subject --to other/workspace
    analyze leave-one-out --groups 2
    export predictions --split validation --out out.npz
    export member MEMBER --out member
    predict new/train1.mkv --words new/train1.tsv --out new.npz
    predict new/train1.mkv --words new/train1.tsv --out new.tsv --member member
    report
    add-members out.npz --replace
"""
API = """
import factory
model = factory.load("workspace")
model.predict("new/train1.mkv", words="new/train1.tsv").save("api.npz")
"""


def write_study(folder, design, scale):
    """Beside it are another cohort and a new film, which grow too, and a pool of four."""
    for name in ("other", "new"):
        (folder / name).mkdir(parents=True)
    simulate(folder, design)
    other = simulate(folder / "other", replace(design, cohort=1))
    prepare(other, folder / "other" / "workspace")
    new = replace(
        SMALL, rows=scale * SMALL.rows, training_episodes=1, validation_episodes=0, seed=1
    )
    simulate(folder / "new", new)
    spec = tiny_backbone("assembled", folder / "model")
    keys = ("family", "model", "vision_model", "audio_model")
    write_yaml(folder / "tiny.yaml", {key: getattr(spec, key) for key in keys})
    recipe = {"backbone": "tiny.yaml", "width": 16}
    grid = {"adapter": ["none", "lora"], "readout": ["linear", "cross_attention"]}
    write_yaml(folder / "pool.yaml", {"recipe": recipe, "grids": [grid]})
    write_yaml(folder / "space.yaml", {"recipe": recipe, "search": {"rank": [1, 2, 4, 8]}})


def costs(folder, words):
    """Each command's label and cost, in an order in which a user might run them."""
    for line in map(str.strip, COMMANDS.strip().splitlines()):
        if is_picked(line, words):
            arguments = [_best(folder) if one == "MEMBER" else one for one in shlex.split(line)]
            yield f"`{line}`", measure(folder, *arguments)
        if line.startswith("report") and is_picked("API", words):
            yield "API: load, predict, save", measure(folder, program=[sys.executable, "-c", API])


def is_picked(label, words):
    return not words or any(word in label for word in words)


def _best(folder):
    members = factory(folder, "status")["members"]
    return next(one["name"] for one in members if one.get("adapter") == "lora")


def run(root, grow, words):
    rows = {}
    for name, design, scale in [("small", SMALL, 1), (grow, GROWN[grow], 10)]:
        if not (root / name).exists():
            write_study(root / name, design, scale)
        for label, cost in costs(root / name, words):
            print(name, label, replace(cost, output=""), file=sys.stderr, flush=True)
            rows.setdefault(label, []).append(cost)
    return markdown(
        ["command", "time", "at 10×", "memory", "at 10×", "longest silence"],
        [
            (
                label,
                *(f"{cost.seconds:.1f} s" for cost in both),
                *(f"{cost.peak_gb:.2f} GB" for cost in both),
                f"{max(cost.silence_s for cost in both):.0f} s",
            )
            for label, both in rows.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--grow", choices=GROWN, default="episodes")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave the files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print(run(Path(arguments.keep or temporary).resolve(), arguments.grow, arguments.words))


if __name__ == "__main__":
    main()
