"""Transcribed words as a table that a person can correct, and pass back."""

import filecmp
import re
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from factory.outputs import write_table
from factory.predict.formats import beside
from factory.study.transcript import Transcript
from factory.study.words import read_words

# A spreadsheet would make a formula, a number, a date or a truth value of these.
_CONVERTED = re.compile(r"^\W|\d|^(true|false)$", re.IGNORECASE)


def save_beside(out: Path, transcript: Transcript) -> Path:
    """Under the first name that is free or holds the same. Any other file may have corrections."""
    with TemporaryDirectory() as folder:
        _write(fresh := Path(folder, "words.tsv"), transcript)
        names = (beside(out, f".words{f'-{n}' if n > 1 else ''}.tsv") for n in count(1))
        path = next(one for one in names if not one.exists() or filecmp.cmp(one, fresh, False))
    if not path.exists():
        _write(path, transcript)
    return path


def as_read_back(transcript: Transcript) -> Transcript:
    """What the table will give. The reader leaves out some words, such as an aligner's `sil`."""
    with TemporaryDirectory() as folder:
        _write(path := Path(folder, "words.tsv"), transcript)
        return read_words(path)


def _write(path: Path, transcript: Transcript) -> None:
    """A no-break space keeps a cell as text. Unlike an apostrophe, it is no part of any word."""
    words = ("\N{NO-BREAK SPACE}" * bool(_CONVERTED.search(one)) + one for one in transcript.words)
    rows = zip(transcript.onset_s.tolist(), transcript.end_s.tolist(), words, strict=True)
    write_table(path, [("onset_s", "end_s", "word"), *rows])
