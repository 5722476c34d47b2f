"""The projects that real work is done on. They are made up, and the same every time."""

import io
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

_MODULES = 20
_C_FILES = 20
_FUNCTIONS = 20
_COMMITTED_FILES = 5000
_FILES_PER_DIRECTORY = 50

_PYTHON_FUNCTION = """
def tally_{n}(text):
    counts = collections.Counter(re.findall(r"\\w+", text.lower()))
    return json.dumps(counts.most_common({n} + 1))
"""
_PYTHON_TEST = """
def test_tally_{n}():
    text = " ".join(f"w{{i}} " * i for i in range(40))
    assert json.loads(part.tally_{n}(text))[-1] == [f"w{{39 - {n}}}", 39 - {n}]
"""
_C_FUNCTION = """
static unsigned long mix_{n}(unsigned long seed) {{
    char text[64];
    for (int round = 0; round < {n} + 8; round++) {{
        snprintf(text, sizeof text, "%lx-%d", seed, round);
        for (size_t i = 0; i < strlen(text); i++)
            seed = isdigit(text[i]) ? seed * 31 + text[i] : seed ^ (seed >> {n}) ^ text[i];
    }}
    return seed + strtoul(text, NULL, 16);
}}
"""
_MAKEFILE = "CFLAGS = -O2 -Wall\nmain: $(patsubst %.c,%.o,$(wildcard *.c))\n"


@dataclass(frozen=True)
class Project:
    title: str
    files: Mapping[str, bytes]
    command: str
    proof: str
    """What the command prints once it has done all the work."""

    def archive(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, content in self.files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), 1_700_000_000
                tar.addfile(member, io.BytesIO(content))
        return buffer.getvalue()


def _repeat(template: str) -> str:
    return "".join(template.format(n=n) for n in range(_FUNCTIONS))


def _wheel() -> bytes:
    source = f"import collections, json, re\n{_repeat(_PYTHON_FUNCTION)}"
    files = {f"tally/part_{n}.py": source for n in range(_MODULES)} | {
        "tally/__init__.py": "",
        "tally-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tally\nVersion: 1\n",
        "tally-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "tally-1.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in (*files, record))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return buffer.getvalue()


def library() -> Project:
    wheel = "tally-1-py3-none-any.whl"
    files = {
        f"index/tally/{wheel}": _wheel(),
        "index/tally/index.html": f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>'.encode(),
    }
    for n in range(_MODULES):
        source = f"import json\nfrom tally import part_{n} as part\n{_repeat(_PYTHON_TEST)}"
        files[f"tests/test_part_{n}.py"] = source.encode()
    command = (
        "pip --isolated --disable-pip-version-check install -q --no-cache-dir "
        '--index-url "file://$PWD/index" --target site tally && '
        "PYTHONPATH=site /usr/bin/python3 -m pytest -q tests"
    )
    tests = _MODULES * _FUNCTIONS
    return Project(f"Install a library, run {tests} tests", files, command, f"{tests} passed")


def c_project() -> Project:
    head = "".join(f"#include <{name}.h>\n" for name in ("ctype", "stdio", "stdlib", "string"))
    head += '#include "parts.h"\n'
    parts = [f"part_{n}" for n in range(_C_FILES)]
    mixes = " + ".join(f"mix_{n}(seed)" for n in range(_FUNCTIONS))
    total = " | ".join(f"{part}(1)" for part in parts)
    files = {
        "Makefile": _MAKEFILE,
        "parts.h": "".join(f"unsigned long {part}(unsigned long);\n" for part in parts),
        "main.c": f'{head}int main(void) {{ if ({total}) puts("it runs"); }}\n',
    }
    for part in parts:
        entry = f"unsigned long {part}(unsigned long seed) {{ return {mixes}; }}\n"
        files[f"{part}.c"] = head + _repeat(_C_FUNCTION) + entry
    encoded = {name: text.encode() for name, text in files.items()}
    return Project(f"Compile {_C_FILES + 1} files of C", encoded, "make -s && ./main", "it runs")


def many_files() -> Project:
    files = {
        f"{number // _FILES_PER_DIRECTORY}/{number}.txt": "".join(
            f"line {line} of file {number}\n" for line in range(100)
        ).encode()
        for number in range(_COMMITTED_FILES)
    }
    # Upkeep would go on in the background, into the next measurement.
    command = (
        "git init -q && git add . && git -c maintenance.auto=false commit -qm First && "
        "git ls-files | wc -l"
    )
    return Project(f"Commit {_COMMITTED_FILES:,} files", files, command, f"{_COMMITTED_FILES}\n")
