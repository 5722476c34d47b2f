"""Reads the data back out of a matplotlib figure, in the form of E2B's `chart`.

`python.py` loads this for a cell that asks for charts. Axes that mix kinds of plot are `unknown`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

_MAX_POINTS = 20_000
# Finding boxes takes the square of this.
_MAX_ARTISTS = 2000
_UNIT = re.compile(r"\s\((.+?)\)|\[(.+?)\]")


def describe(figure: Any) -> dict[str, Any] | None:
    """None if it is blank, or holds too much."""
    every = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    artists = [each for axes in every for each in _artists(axes)]
    points = sum(len(each.get_xydata()) for axes in every for each in axes.lines)
    points += sum(len(each.get_offsets()) for axes in every for each in axes.collections)
    if not artists or len(artists) > _MAX_ARTISTS or points > _MAX_POINTS:
        return None
    charts = [_chart(axes) for axes in every]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}


def _artists(axes: Any) -> list[Any]:
    # Rules such as axhline's are not data, and seaborn adds empty lines for its legend.
    lines = [
        each
        for each in axes.lines
        if each.get_transform() is axes.transData and len(each.get_xydata())
    ]
    return [*lines, *axes.patches, *axes.collections, *axes.images]


def _chart(axes: Any) -> dict[str, Any]:
    artists, found = _artists(axes), None
    kinds = {type(each).__name__ for each in artists}
    if axes.name == "rectilinear" and kinds:
        if kinds <= {"Line2D", "PathPatch"}:
            found = _boxes(axes, artists)
        if found is None and kinds == {"Line2D"}:
            found = _points(axes, "line", [(each, each.get_xydata()) for each in artists])
        elif kinds == {"PathCollection"}:
            found = _points(axes, "scatter", [(each, each.get_offsets()) for each in artists])
        elif kinds == {"Rectangle"} and axes.containers:
            found = _bars(axes)
        elif kinds - {"Shadow"} == {"Wedge"}:
            found = _pie([each for each in artists if type(each).__name__ == "Wedge"])
    return {"title": axes.get_title() or None, **(found or {"type": "unknown", "elements": []})}


def _number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def _name(artist: Any, default: str) -> str:
    label = str(artist.get_label() or "_")
    return default if label.startswith("_") else label


def _captions(x_axis: Any, y_axis: Any) -> dict[str, Any]:
    captions = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        unit = _UNIT.search(text := axis.get_label_text())
        captions[f"{name}_label"] = text or None
        captions[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return captions


def _scale(axis: Any) -> tuple[str, Callable[[float], object]]:
    """Its name, and what a position on it stands for."""
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    if kind == "StrCategoryConverter":
        return "categorical", axis.get_major_formatter()
    if kind == "PeriodConverter":  # pandas counts periods, where matplotlib counts days.
        period = import_module("pandas").Period
        return "datetime", lambda at: period(ordinal=int(at), freq=axis.freq).start_time.isoformat()
    if kind.endswith(("DateConverter", "DatetimeConverter")):
        to_date = import_module("matplotlib.dates").num2date
        return "datetime", lambda at: to_date(at).isoformat()
    return axis.get_scale(), float


def _points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> dict[str, Any]:
    chart, readers = {"type": kind, **_captions(axes.xaxis, axes.yaxis)}, []
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"], read = _scale(axis)
        chart[f"{name}_ticks"] = [read(at) for at in axis.get_majorticklocs()]
        chart[f"{name}_tick_labels"] = [each.get_text() for each in axis.get_majorticklabels()]
        readers.append(read)
    read_x, read_y = readers
    chart["elements"] = [
        {
            "label": _name(artist, f"{kind.title()} {number}"),
            "points": [
                [read_x(x), read_y(y)]
                for x, y in points.tolist()
                # A gap is NaN in a line, and None in a scatter plot.
                if None not in (x, y) and math.isfinite(x) and math.isfinite(y)
            ],
        }
        for number, (artist, points) in enumerate(series)
    ]
    return chart


def _namer(axis: Any) -> Callable[[float], str]:
    """For the middle of a bar or a box: the nearest tick's label, if the ticks are categories."""
    if type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator"):
        texts = (each.get_text() for each in axis.get_majorticklabels())
        if labels := dict(zip(axis.get_majorticklocs(), texts)):
            return lambda at: labels[min(labels, key=lambda tick: abs(tick - at))]
    scale, read = _scale(axis)
    return lambda at: str(read(at)) if scale == "datetime" else f"{at:g}"


def _bars(axes: Any) -> dict[str, Any]:
    """As with boxes, `x` is the axis of the categories, whichever way they lie."""
    along = int(axes.containers[0].orientation == "horizontal")
    both = axes.xaxis, axes.yaxis
    name_at = _namer(both[along])
    elements = [
        {
            "label": name_at(bar.get_xy()[along] + (bar.get_width(), bar.get_height())[along] / 2),
            "group": _name(bars, f"Group {number}"),
            "value": _number(value),
        }
        for number, bars in enumerate(axes.containers)
        for bar, value in zip(bars, bars.datavalues)
    ]
    return {"type": "bar", **_captions(both[along], both[1 - along]), "elements": elements}


def _pie(wedges: list[Any]) -> dict[str, Any]:
    elements = [
        # matplotlib works these angles out in single precision.
        {
            "label": each.get_label(),
            "angle": round(float(abs(each.theta2 - each.theta1)), 4),
            "radius": float(each.r),
        }
        for each in wedges
    ]
    return {"type": "pie", "elements": elements}


def _boxes(axes: Any, artists: list[Any]) -> dict[str, Any] | None:
    """matplotlib keeps no record of a box plot, so each box is known by its lines."""
    both, shapes = (axes.xaxis, axes.yaxis), [each.get_path().vertices for each in artists]
    outlines = [each for each in shapes if len(each) in (5, 6) and (each[0] == each[4]).all()]
    for along in (0, 1) if outlines else ():
        name_at, order = _namer(both[along]), [along, 1 - along]
        lines = [each[:, order].tolist() for each in shapes]
        boxes = [_box(each[:4, order].tolist(), lines, name_at) for each in outlines]
        if elements := [each for each in boxes if each]:
            captions = _captions(both[along], both[1 - along])
            return {"type": "box_and_whisker", **captions, "elements": elements}
    return None


def _box(
    corners: list[Any], lines: list[Any], name_at: Callable[[float], str]
) -> dict[str, Any] | None:
    """Each point is a position among the categories, and a value."""
    (left, first), (right, third) = min(corners), max(corners)
    middle = (left + right) / 2
    upright = [
        [value for _, value in line]
        for line in lines
        if all(math.isclose(at, middle, abs_tol=1e-9) for at, _ in line)
    ]
    ends = [each[1] for each in upright if len(each) == 2 and each[0] in (first, third)]
    medians = [each[0][1] for each in lines if [at for at, _ in each] == [left, right]]
    if len(ends) != 2 or not medians or left == right:
        return None
    least, most = sorted(ends)
    return {
        "label": name_at(middle),
        "min": least,
        "first_quartile": first,
        "median": medians[0],
        "third_quartile": third,
        "max": most,
        "outliers": [value for each in upright for value in each if not least <= value <= most],
    }
