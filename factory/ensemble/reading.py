"""Read a whole pool's predictions, a few parcels at a time, as fast as the disk gives them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from factory.entries import Entry
from factory.predictions import z_reader
from factory.study.model import Split

BLOCK_BYTES = 2**27
_READERS = 4  # A network disk answers several reads in the time of one.


def read_blocks(
    entries: Sequence[Entry], split: Split, blocks: Sequence[slice]
) -> Iterator[np.ndarray]:
    """Each block's z-scores, (members, parcels, rows) float16, valid until the next is asked for.

    The next block is read meanwhile. Two buffers take turns, as fresh memory is slower than a disk.
    """
    readers = [z_reader(entry, split.name) for entry in entries]
    largest = max(block.stop - block.start for block in blocks)
    buffers = np.empty((2, len(entries), largest, split.rows), np.float16)

    def read(index: int, first_member: int) -> None:
        block = blocks[index]
        for member in range(first_member, len(readers), _READERS):
            readers[member](block.start, buffers[index % 2, member, : block.stop - block.start])

    with ThreadPoolExecutor(_READERS) as threads:
        reads = threads.map(read, [0] * _READERS, range(_READERS))
        for index, block in enumerate(blocks):
            list(reads)
            if index + 1 < len(blocks):
                reads = threads.map(read, [index + 1] * _READERS, range(_READERS))
            yield buffers[index % 2, :, : block.stop - block.start]


def widen(halves: np.ndarray, out: np.ndarray, gains: np.ndarray | float = 1.0) -> np.ndarray:
    """Write finite float16 values, times gains below 2¹⁶, into the float32 array `out`.

    The conversion is exact. NumPy's own cast takes four times as long.
    """
    bits = out.view(np.int32)
    np.left_shift(halves.view(np.int16), 13, out=bits, dtype=np.int32)
    bits &= ~0x70000000  # where the sign was repeated
    out *= np.asarray(gains * 2.0**112, np.float32)  # The exponents' biases differ by 112.
    return out


def cut(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
