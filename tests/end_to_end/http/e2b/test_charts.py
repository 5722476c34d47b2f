"""A plot's data, through E2B's own SDK, in the `data` image."""

import e2b_code_interpreter
import pytest

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.home import cache_directory
from sandbox_core.images import extra
from sandbox_core.images.cache import Cache

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(1200)]

BOX = {"label": "1", "min": 1, "first_quartile": 2, "median": 3, "third_quartile": 4, "max": 4}
CHARTS = {
    "plt.plot([1, 2, 3], [4, None, 6]); plt.axhline(5)": (
        "line",
        [{"label": "Line 0", "points": [[1, 4], [3, 6]]}],
    ),
    "pd.Series([7], pd.period_range('2020-02', periods=1, freq='M'), name='s').plot()": (
        "line",
        [{"label": "s", "points": [["2020-02-01T00:00:00", 7]]}],
    ),
    "plt.scatter(['a'], [2], label='s'); plt.gcf()": (
        "scatter",
        [{"label": "s", "points": [["a", 2]]}],
    ),
    "plt.barh(['a', 'b'], [2, 2], label='g')": (
        "bar",
        [{"label": name, "group": "g", "value": 2} for name in "ab"],
    ),
    "plt.pie([9, 1], labels=['a', 'b'])": (
        "pie",
        [{"label": "a", "angle": 324, "radius": 1}, {"label": "b", "angle": 36, "radius": 1}],
    ),
    "plt.boxplot([1, 2, 3, 4, 99])": ("box_and_whisker", [BOX | {"outliers": [99]}]),
    "plt.subplots(2); plt.imshow([[1]])": (
        "superchart",
        [{"type": "unknown", "title": None, "elements": []}] * 2,
    ),
}


async def test_a_plot_comes_with_its_data(e2b_environment):
    await extra.ensure("data", Cache(cache_directory()), None, ignore_progress)
    notebook = e2b_code_interpreter.Sandbox.create(timeout=1200)

    def plot(code):
        (shown,) = (each for each in notebook.run_code(code).results if each.png)
        return shown

    notebook.run_code("import pandas as pd, matplotlib.pyplot as plt")
    for code, wanted in CHARTS.items():
        chart = plot(code).chart.to_dict()
        assert (chart["type"], chart["elements"]) == wanted, code
    chart = plot("plt.semilogy([1, 10]); plt.title('T'); plt.xlabel('Time (s)')").chart
    assert (chart.title, chart.x_unit, chart.y_label, chart.y_scale) == ("T", "s", None, "log")
    assert plot("plt.plot(range(30_000))").chart is None
