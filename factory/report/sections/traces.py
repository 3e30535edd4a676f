"""Predicted and measured responses over time, for a typical parcel beside the best."""

import numpy as np

from factory.report import drawing
from factory.report.parts import Chart, Section
from factory.report.sources import Sources
from factory.scoring import standardize

_MOST_ROWS = 180


def traces(sources: Sources) -> Section:
    scoring, study = sources.validation, sources.study
    subject = _median(scoring.scores.draws[0])
    r, own = scoring.scores.r[subject], study.subject_rows(scoring.split)[subject]
    parcels = {"Best": int(np.nanargmax(r))}
    if _median(r) != parcels["Best"]:
        parcels["Median"] = _median(r)
    segments = [one for one in scoring.split.segments if one.subject == study.subjects[subject]]
    where = [(one.stimulus, time_s) for one in segments for time_s in one.times_s(study.tr_s)]
    columns = [*parcels.values()]
    measured = scoring.scorer.responses[own, columns]
    predicted = standardize(np.where(np.isnan(measured), np.nan, scoring.predictions[own, columns]))
    shown = min(len(where), _MOST_ROWS)
    starts = np.cumsum([len(one) for one in segments])
    starts = starts[starts < shown]
    # A NaN breaks the line where one recording ends and the next begins.
    times_s = np.insert(study.tr_s * np.arange(shown, dtype=float), starts, np.nan)

    figure = drawing.new_figure(0.65 + 1.25 * len(parcels))
    rows = figure.subplots(len(parcels), sharex=True, sharey=True, squeeze=False)[:, 0]
    numbers: list[tuple[object, ...]] = [
        ("subject", "parcel", "stimulus", "time_s", "measured", "predicted")
    ]
    for column, (axes, (rank, parcel)) in enumerate(zip(rows, parcels.items(), strict=True)):
        name, both = sources.atlas.names[parcel], (measured[:, column], predicted.z[:, column])
        lines = [
            axes.plot(times_s, np.insert(values[:shown], starts, np.nan), color=colour, lw=width)[0]
            for values, colour, width in zip(
                both, (drawing.GREY, drawing.BLUE), (0.8, 1.2), strict=True
            )
        ]
        for start in starts:
            axes.axvline(study.tr_s * (start - 0.5), color=drawing.FAINT, linewidth=0.8)
        axes.set_title(f"{rank} parcel: {drawing.short(name, 50)}, r = {r[parcel]:.2f}")
        axes.set_ylabel("z-score")
        axes.margins(x=0.005)
        numbers += [
            (study.subjects[subject], name, *where[row], both[0][row], both[1][row])
            for row in range(shown)
        ]
    rows[-1].set_xlabel("seconds of validation recordings")
    drawing.legend(figure, list(zip(("measured", "predicted"), lines, strict=True)))

    who = study.subjects[subject]
    if len(scoring.subjects) > 1:
        who += ", the subject with the median score"
    part = f"the first {shown:,} of" if where[shown:] else "all"
    caption = (
        f"From {who}: {part} {len(where):,} validation rows. Parcels are ranked "
        "by their r on all those rows, so the best one flatters and the median one is typical. "
        "Predictions are scaled to the variance of the measurements."
        + " Upright lines separate the recordings."
        * bool(len(starts))
    )
    return Section("Traces", [Chart("traces", "Predicted and measured", caption, figure, numbers)])


def _median(values: np.ndarray) -> int:
    """The place of the middle one that is not NaN, or of the lower of two."""
    return int(np.argsort(values)[((~np.isnan(values)).sum() - 1) // 2])
