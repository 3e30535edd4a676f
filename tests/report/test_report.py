import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from factory.cli import main
from factory.ensemble.stored import Ensemble
from factory.predictions import stored_members
from factory.report import drawing
from factory.report.build import write_report
from factory.report.parts import Chart, Heading, Note, Table
from factory.report.rendering import SIMULATED, render
from factory.report.sections.adaptation import adaptation
from factory.report.sections.analyses import analyses
from factory.report.sections.ensemble import ensemble
from factory.report.sections.scores import scores
from factory.report.sources import Sources
from factory.study.model import Study, responses
from factory.workspace import Workspace
from tests.ensemble.pools import by_recording, pool_workspace, simulate_pool
from tests.report.pools import BACKBONES, PARCELS, SUBJECTS, planted_pool, twins
from tests.support import add_arrays, ensemble_here, simulated_study, smooth_noise, study_of_arrays


def numbers(reported, stem):
    with Path(reported.figures_folder, f"{stem}.csv").open() as file:
        return list(csv.DictReader(file))


def column(rows, key):
    return np.array([row[key] or np.nan for row in rows], float)


def parts_of(section, workspace, kind):
    with drawing.styled():
        return [one for one in section(Sources.of(workspace)).parts if isinstance(one, kind)]


def factory(workspace, *arguments):
    return main([*map(str, arguments), "--json", "--workspace", str(workspace.root)])


def correlations(workspace, split):
    """(subjects, the parcels that vary)"""
    study = Study.load(workspace)
    x = Ensemble.load(workspace).predict(workspace, study, study.splits[split])
    y, subjects = responses(workspace, split)[:], study.subject_rows(study.splits[split])
    return np.array([[np.corrcoef(x[s, p], y[s, p])[0, 1] for p in range(5)] for s in subjects])


@pytest.mark.parametrize("split", ["validation", "test"])
def test_parcels_subjects_and_regions_have_numpys_correlations(hostile, split):
    workspace, reported = hostile
    r = correlations(workspace, split)
    by_parcel = column(numbers(reported, f"r-{split}"), "ensemble")
    np.testing.assert_allclose(by_parcel, [*r.mean(axis=0), np.nan], atol=1e-5)
    by_subject = numbers(reported, f"subjects-{split}")
    np.testing.assert_allclose(column(by_subject, "r"), [r.mean(), *r.mean(axis=1)], atol=1e-5)
    regions = numbers(reported, f"regions-{split}")
    expected = {PARCELS[0]: r[:, ::2].mean(), f"'{PARCELS[1]}": r[:, 1::2].mean()}
    assert {row["region"]: float(row["r"]) for row in regions} == pytest.approx(expected, abs=1e-5)
    assert (np.diff([column(regions, key) for key in ("low", "r", "high")], axis=0) > 0).all()


def test_the_planted_gain_is_found_for_each_backbone_from_its_pairs_alone(hostile):
    workspace, reported = hostile
    r = {member.name: member.validation_r for member in stored_members(workspace)}
    rows = {row["backbone"].lstrip("'"): row for row in numbers(reported, "frozen-and-adapted")}
    for backbone in BACKBONES:
        gain = np.mean([r[f"{backbone}-lora-s{s}"] - r[f"{backbone}-none-s{s}"] for s in (0, 1)])
        assert float(rows[backbone]["gain"]) == pytest.approx(gain, abs=1e-4)
        assert rows[backbone]["pairs"] == "2" and float(rows[backbone]["low"]) > 0
    gains = column(rows.values(), "gain")
    by_parcel = column(numbers(reported, "adapter-gain"), "adapted − frozen")
    assert np.nanmean(by_parcel) == pytest.approx(gains.mean(), abs=1e-5)


def test_weights_are_shares_and_traces_show_the_best_and_the_median_parcel(hostile):
    workspace, reported = hostile
    weights, stored = numbers(reported, "weight-by-backbone"), Ensemble.load(workspace)
    size = np.abs(stored.weights[:, :5])
    is_first = [member.recipe["backbone"] == BACKBONES[0] for member in stored.members]
    share = (size[..., is_first].sum(axis=2) / size.sum(axis=2)).mean(axis=0)
    np.testing.assert_allclose(column(weights, BACKBONES[0]), [*share, np.nan], atol=1e-5)
    traces = numbers(reported, "traces")
    ranks = min(correlations(workspace, "validation"), key=np.mean).argsort()
    shown = dict.fromkeys(row["parcel"].lstrip("'") for row in traces)
    assert list(shown) == [PARCELS[ranks[4]], PARCELS[ranks[2]]]
    assert (traces[41]["stimulus"], traces[41]["time_s"]) == ("ep1", "2.0")


def test_each_figure_is_saved_for_a_paper_and_no_cell_is_a_formula(hostile):
    _, reported = hostile
    assert {"scaling", "quality-and-diversity"} < set(reported.figures)
    for stem in reported.figures:
        assert Path(reported.figures_folder, f"{stem}.pdf").read_bytes().startswith(b"%PDF")
        with Image.open(Path(reported.figures_folder, f"{stem}.png")) as image:
            assert image.info["dpi"] == pytest.approx((300, 300), abs=0.1)
        rows = numbers(reported, stem)
        assert all(row["simulated"] == "True" for row in rows)
        assert not any(cell.startswith("=") for row in rows for cell in [*row, *row.values()])
    assert f"'{SUBJECTS[1]}" in [row["subject"] for row in numbers(reported, "subjects-test")]


def test_a_figure_keeps_odd_names_in_its_legend_and_out_of_its_path(tmp_path):
    with drawing.styled():
        figure = drawing.new_figure(1)
        drawing.legend(figure, [(name, figure.gca().plot(0)[0]) for name in BACKBONES])
        charts = [Chart(name, "", "", figure, [["x"]]) for name in ("r-../a", "r-..:a")]
        stems = {render(chart, tmp_path, simulated=True).stem for chart in charts}
    assert [text.get_text() for text in figure.legends[0].texts] == BACKBONES
    assert figure.texts[0].get_text() == SIMULATED
    assert len(stems) == 2 and {path.stem for path in tmp_path.iterdir()} == stems


def test_from_nothing_to_one_added_member_of_one_subject(tmp_path, capsys):
    values = smooth_noise(np.random.default_rng(0), 3, 80, 1)
    bold = {"a/one": values[0], "a/two": values[1]}
    splits = {"validation": ["one"], "lacked": ["two"], "blind": ["three"]}
    workspace = study_of_arrays(tmp_path, bold, splits, three={"rows": 9})
    assert factory(workspace, "report") == 1
    assert "factory launch-pool" in capsys.readouterr().err
    add_arrays(workspace, {"only": {"a/one": values[0] + values[2], "a/three": values[2, :9]}})
    assert factory(workspace, "report") == 0
    page = Path(json.loads(capsys.readouterr().out)["out"]).read_text()
    assert f"<b>{np.corrcoef(values[0].T, (values[0] + values[2]).T)[0, 1]:.3f}</b>" in page
    for told in ("no ensemble yet", "No member has predictions", "has no recordings"):
        assert told in page
    assert "Simulated" not in page and "nan" not in page.split("<main>")[1].split("<figure>")[0]


def test_an_ensemble_that_is_old_or_broken_is_said_to_be(tmp_path):
    bold, members = simulate_pool([1, 0.5, 0.2])
    workspace = pool_workspace(tmp_path, bold, members[:2])
    ensemble_here(workspace)
    workspace.ensemble_work.clear()
    assert [note.command for note in parts_of(ensemble, workspace, Note)] == ["ensemble --folds 5"]
    add_arrays(workspace, {"late": by_recording(members[2])})
    assert "gained 1 member" in parts_of(scores, workspace, Note)[0].text
    add_arrays(workspace, {"m00": by_recording(members[2])}, replace=True)
    told = parts_of(scores, workspace, Note)[0].text
    assert "changed or gone" in told and "the scores of m01" in told


def test_the_first_formats_workspace_gets_a_report(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "workspaces" / "format-1", tmp_path / "old")
    assert "An earlier version built" in Path(write_report(Workspace.open(root)).out).read_text()


def test_controls_are_kept_out_of_the_adapters_gain(tmp_path):
    recipes = twins(["x"])
    for control in ({"shift_targets": True}, {"weights_seed": 0}):
        recipes |= {f"{name}{control}": keys | control for name, keys in twins(["x"]).items()}
    workspace = planted_pool(tmp_path, recipes, np.ones(2), 0.5)
    told, table = parts_of(adaptation, workspace, str | Table)
    assert "Over 1 pair of" in told
    assert {(row[0], row[2].value) for row in table.rows} == {("x", 1), ("x, random weights", 1)}


def test_an_analysis_is_outdated_by_what_it_rests_on_and_by_nothing_else(tmp_path):
    bold, members = simulate_pool([1, 0.5, 0.2])
    bold[1] += bold[0]
    workspace = pool_workspace(tmp_path, bold, members[:2])
    ensemble_here(workspace)
    for command in ("score", "score --member m01", "analyze residual", "analyze noise-ceiling"):
        assert factory(workspace, *command.split()) == 0

    def outdated():
        return {one.text for one in parts_of(analyses, workspace, Heading) if one.flag}

    assert len(parts_of(analyses, workspace, Heading)) == 3 and not outdated()
    records = [workspace.analyses[key].record() for key in workspace.analyses.ids()]
    assert str(tmp_path) not in json.dumps(records)
    add_arrays(workspace, {"late": by_recording(members[2])})
    assert outdated() == (old := {"What the pool leaves unexplained"})
    ensemble_here(workspace)
    assert outdated() == (old := old | {"The score of the ensemble on validation"})
    add_arrays(workspace, {"m01": by_recording(members[2])}, replace=True)
    assert outdated() == old | {"The score of m01 on validation"}
    assert factory(workspace, "score", "--member", "m01") == 0
    assert outdated() == old


def test_attribution_maps_sum_to_each_parcels_r(tmp_path, tiny, monkeypatch, capsys):
    from factory.analysis.attribution import attribution
    from factory.executors import in_this_process
    from tests.analysis.probing import printed, train_twins

    workspace = simulated_study(tmp_path, rows=20, validation_episodes=2)
    _, adapted = train_twins(workspace, tiny(), width=4)
    attribution(workspace, executor=in_this_process)
    assert "Only a table was kept" in parts_of(analyses, workspace, Note)[0].text
    printed(monkeypatch, capsys, workspace, "attribution")
    (chart,) = parts_of(analyses, workspace, Chart)
    r = next(one.validation_r for one in stored_members(workspace) if one.id == adapted.id)
    assert np.mean([sum(row[2:]) for row in chart.numbers[1:]]) == pytest.approx(r, abs=2e-3)
