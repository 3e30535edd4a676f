"""A miniature Algonauts folder, through the four commands and all nine backbones at tiny size."""

import shutil
from collections import Counter
from itertools import combinations, cycle
from zipfile import ZipFile

import numpy as np
import pytest

from factory.study import decoding
from factory.study.prepare import prepare
from tests import algonauts_tree as mini
from tests.commands import factory
from tests.support import snapshot, write_yaml
from tests.tiny_challenge import TREE, commands, write_stand_ins

pytestmark = pytest.mark.slow

PARCELS, ROWS, SELECT = 6, 20, 4
CLIPS = (*mini.TRAIN, *mini.VALIDATION, *mini.ID, *mini.OOD)
COMMANDS = commands(SELECT)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the tree and its workspace, and what `prepare` said."""
    folder = tmp_path_factory.mktemp("challenge")
    mini.build_tree(folder / TREE, PARCELS, ROWS)
    return folder, factory(folder, *COMMANDS["prepare"])


def decoded_files(workspace):
    """Writing a file again changes its inode."""
    return {path.name: path.stat().st_ino for path in workspace.glob("media/*.arrow")}


def load_submission(path):
    with ZipFile(path) as zipped:
        (name,) = zipped.namelist()
        return np.load(zipped.open(name), allow_pickle=True).item()


def test_four_commands_take_nine_backbones_to_both_submissions(prepared, tmp_path):
    folder, study = prepared
    assert (study["subjects"], study["parcels"], study["stimuli"]) == (4, PARCELS, len(CLIPS))
    assert "No words in chaplin1, chaplin2." in study["notes"]

    shutil.copytree(folder / "workspace", tmp_path / "workspace")
    readouts, dropouts = cycle(["linear", "cross_attention", "gated_mlp"]), cycle([0.3, 0])
    grids = [
        {"backbone": file, "readout": next(readouts), "stream_dropout": next(dropouts)}
        for file in write_stand_ins(tmp_path)
    ]
    write_yaml(tmp_path / "pool.yaml", {"grids": grids})
    launched = factory(tmp_path, *COMMANDS["launch"], HF_HUB_OFFLINE="1")
    assert (launched["trained"], launched["skipped"], launched["failed"]) == (9, 0, 0)
    members = factory(tmp_path, "status")["members"]
    assert Counter(one["backbone"] for one in members) == Counter(one["backbone"] for one in grids)
    assert len({one["validation_r"] for one in members}) == 9

    summary = factory(tmp_path, *COMMANDS["ensemble"])
    assert (summary["members"], len(summary["selected"])) == (9, SELECT)
    # The responses are noise, so a score would be a leak.
    assert abs(summary["selected_out_of_fold_r"]) < 0.15

    for split, clips in [("id", mini.ID), ("ood", mini.OOD)]:
        scores = factory(tmp_path, *COMMANDS[split])
        assert scores["validation_r"] == pytest.approx(summary["selected_out_of_fold_r"], abs=1e-3)
        submission = load_submission(tmp_path / f"{split}.zip")
        assert tuple(submission) == mini.SUBJECTS
        for subject, arrays in submission.items():
            assert {clip: array.shape for clip, array in arrays.items()} == {
                clip: (mini.sample_number(subject, clip, ROWS), PARCELS) for clip in clips
            }
            for array in arrays.values():
                assert array.dtype == np.float32
                assert (array.std(axis=0) > 0).all()
        # Chaplin's two parts differ only in picture and sound.
        for one, other in combinations(submission["sub-01"].values(), 2):
            assert not np.allclose(one, other, atol=0.01)


def test_a_second_prepare_decodes_nothing(prepared):
    folder, study = prepared
    before = decoded_files(folder / "workspace")
    assert len(before) == len(CLIPS)
    assert factory(folder, *COMMANDS["prepare"]) == study
    assert decoded_files(folder / "workspace") == before


def test_a_prepare_that_was_cut_short_goes_on_where_it_stopped(prepared, tmp_path, monkeypatch):
    folder, study = prepared
    workspace, decode = tmp_path / "workspace", decoding.decode

    def decode_five(source, target):
        if len(decoded_files(workspace)) == 5:
            raise KeyboardInterrupt
        decode(source, target)

    monkeypatch.setattr(decoding, "decode", decode_five)
    with pytest.raises(KeyboardInterrupt):
        prepare(folder / TREE, workspace)
    kept = decoded_files(workspace)
    assert "Run `factory prepare`" in factory(tmp_path, "status", exit_code=1)["error"]

    assert factory(folder, *COMMANDS["prepare"], "--workspace", workspace) == study
    assert kept.items() < decoded_files(workspace).items()
    resumed, whole = (
        {path.name: content for path, content in snapshot(root / "media").items()}
        for root in (workspace, folder / "workspace")
    )
    assert resumed == whole
