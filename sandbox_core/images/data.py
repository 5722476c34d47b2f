"""The `data` image: what `base` has, with Python's usual libraries for analysis and plots."""

from dataclasses import replace

from sandbox_core.images import base

NAME = "data"

_LIBRARIES = (
    *("numpy", "pandas", "scipy", "sklearn", "statsmodels", "sympy"),
    *("matplotlib", "seaborn", "pil"),
    *("openpyxl", "bs4", "lxml", "requests", "tabulate", "yaml"),
)
RECIPE = replace(
    base.RECIPE,
    title="the data image",
    # Without OpenBLAS, numpy gets the reference BLAS, which is many times slower.
    packages=(*base.RECIPE.packages, "libopenblas0-pthread", *(f"python3-{n}" for n in _LIBRARIES)),
    commands=(
        *base.RECIPE.commands,
        # What pip installs comes first, so it can also replace one of these with a newer one.
        """sed -i '/^include-system-site-packages/s/false/true/' "$1/opt/venv/pyvenv.cfg" """,
        # Or each machine's first plot would wait for a list of fonts, and report it as a change.
        'chroot "$1" runuser -u agent -- env -i HOME=/home/agent PATH=/usr/bin '
        'python3 -c "import matplotlib.pyplot"',
    ),
)
