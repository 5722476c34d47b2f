"""The `data` image, which the first run builds."""

import anyio
import pytest

from policies.output import image_type
from sandbox_core import AsyncFirecell
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.home import cache_directory
from sandbox_core.images import extra
from sandbox_core.images.cache import Cache

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(1200)]

LIBRARIES = "bs4, lxml, numpy, openpyxl, PIL, requests, scipy, sklearn, statsmodels, sympy, yaml"
# A newer numpy, as far as pip can tell.
WHEEL = """
import zipfile
with zipfile.ZipFile("numpy-99-py3-none-any.whl", "w") as wheel:
    wheel.writestr("numpy/__init__.py", "__version__ = '99'")
    about = "Metadata-Version: 2.1\\nName: numpy\\nVersion: 99"
    wheel.writestr("numpy-99.dist-info/METADATA", about)
    wheel.writestr("numpy-99.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
    wheel.writestr("numpy-99.dist-info/RECORD", "")
%pip install -q --no-index numpy-99-py3-none-any.whl
import numpy
numpy.__version__
"""


async def test_tables_plots_and_pip(tools, shared_home, monkeypatch):
    await extra.ensure("data", Cache(cache_directory()), None, ignore_progress)
    machine = await tools.create(image="data")

    async def kinds_shown(code):
        result = await tools.client.call_tool("run_code", {"machine": machine.name, "code": code})
        assert '"exit_code":0' in result.content[0].text, result.content[0].text
        return [each.mime_type for each in result.content if each.type == "image"]

    await machine.run(f"python3 -c 'import {LIBRARIES}'")
    imports = "import pandas as pd, seaborn as sns, matplotlib.pyplot as plt\n"
    wide = "frame = pd.DataFrame({f'column_{n}': [n, None] for n in range(12)})\nframe"
    result = await machine.call("run_code", code=imports + wide)
    assert all(f"column_{n}" in result["result"] for n in range(12))
    assert (result["effects"], result["stderr"]) == ({}, "")
    wider = await machine.call("run_code", code="frame.add_suffix('_' * 20)")
    assert len(wider["result"].splitlines()) == 3
    for code, count in {
        "frame.plot()": 1,
        "1": 0,
        "%matplotlib inline\nplt.plot([1]); plt.show(); sns.histplot([1, 2]); plt.show()": 2,
        "figure, axes = plt.subplots(); figure": 1,
        "import matplotlib; matplotlib.use('Agg'); plt.plot([1])": 1,
        "import PIL.Image; PIL.Image.new('RGB', (8, 8))": 1,
    }.items():
        assert await kinds_shown(code) == ["image/png"] * count, code

    monkeypatch.setenv("FIRECELL_HOME", str(shared_home.path))
    program = await AsyncFirecell().get(machine.name)
    table, plot = (await program.run_code("plt.plot([1]); frame[['column_3']]")).displays
    assert (table.table, "<table" in table.html) == ({"column_3": [3, None]}, True)
    assert set(plot.data) == {"text/plain", "image/png"}  # Nobody has asked for its chart.
    assert await anyio.to_thread.run_sync(image_type, plot.image) == "image/png"
    assert (await program.run_code(WHEEL, context="fresh")).result == "'99'"
