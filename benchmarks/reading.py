"""Time and peak memory of `prepare` for one long simulated recording, as text and as an array.

python benchmarks/reading.py [ROWS ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PARCELS, BLOCK_ROWS = 1000, 1000
STUDY = """\
tr: 1
simulated: true
stimuli: [{{name: film}}]
recordings: [{{subject: one, stimulus: film, bold: {bold}}}]
splits: {{train: [{{stimulus: film, start: 500}}], validation: [{{stimulus: film, stop: 500}}]}}
"""


def write_bold(folder, rows):
    """One block over and over, which keeps this process small and is as hard to read."""
    block = np.random.default_rng(0).normal(size=(BLOCK_ROWS, PARCELS)).astype(np.float32)
    np.savetxt(folder / "block.tsv", block, "%.3f", "\t")
    text = (folder / "block.tsv").read_bytes()
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, PARCELS)}
    with (folder / "bold.tsv").open("wb") as table, (folder / "bold.npy").open("wb") as array:
        np.lib.format.write_array_header_1_0(array, header)
        for _ in range(rows // BLOCK_ROWS):
            table.write(text)
            array.write(block.data)


def measure(folder, bold):
    """Seconds, and MB."""
    (folder / "study.yaml").write_text(STUDY.format(bold=bold))
    command = "from factory.cli import main; raise SystemExit(main())"
    with tempfile.TemporaryDirectory() as workspace:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-c", command, "prepare", "study.yaml", "--workspace", workspace],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    for rows in map(int, sys.argv[1:] or (5_000, 50_000)):
        with tempfile.TemporaryDirectory() as name:
            write_bold(Path(name), rows)
            for bold in ("bold.npy", "bold.tsv"):
                seconds, mb = measure(Path(name), bold)
                print(f"{rows:7,} rows  {bold}  {seconds:6.1f} s  {mb:6,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
