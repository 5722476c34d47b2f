import re
from pathlib import Path

import pytest

from policies.toml_file import BadFileError
from sandbox_core.tenants.policy_file import load_policy, shipped_policy

STANDARD = {
    "machines": 50,
    "default_lifetime_s": 28800,
    "max_lifetime_s": 86400,
    "allow_persistent": False,
    "allow_root": True,
    "allow_emulated": True,
    "allow_gvisor": True,
    "max_vcpus": 4,
    "max_memory_mib": 8192,
    "max_disk_gib": 100,
    "max_saved_states": 100,
    "max_saved_mib": 32768,
    "idle_hibernate_s": 900,
    "total_vcpus": None,
    "total_memory_mib": None,
    "total_disk_gib": None,
    "machine_hours_per_month": None,
    "audit_mib_per_day": 512,
    "requests_per_s": 100,
    "concurrent_calls": 128,
}
LOCKED = 'extends = "locked"\n'
DOCS = Path(__file__).parents[2] / "docs" / "policy.md"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.toml"


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def limits_of(path, text):
    return load_policy(write(path, text)).policy.limits.model_dump()


def test_a_missing_file_is_not_an_empty_one(path):
    with pytest.raises(BadFileError, match="no such file"):
        load_policy(path)


def test_shipped_policies():
    assert shipped_policy("standard").limits.model_dump() == STANDARD
    assert shipped_policy("open").limits.model_dump() == STANDARD
    assert shipped_policy("locked").limits.model_dump() == STANDARD | {"allow_root": False}
    with pytest.raises(BadFileError, match="must be 'locked', 'standard' or 'open'"):
        shipped_policy("../shipped/standard")


def test_file_extends_standard_unless_it_names_another(path):
    assert load_policy(write(path, "")).policy == shipped_policy("standard")
    assert load_policy(write(path, LOCKED)).policy == shipped_policy("locked")
    own = "[limits]\nmachines = 3"
    assert limits_of(path, own) == STANDARD | {"machines": 3}
    assert limits_of(path, LOCKED + own) == STANDARD | {"machines": 3, "allow_root": False}
    assert limits_of(path, LOCKED + "limits.allow_root = true") == STANDARD


def test_inherited_default_lifetime_follows_a_lower_maximum_only(path):
    assert limits_of(path, "limits.max_lifetime_s = 60")["default_lifetime_s"] == 60
    assert limits_of(path, "limits.max_lifetime_s = 99999")["default_lifetime_s"] == 28800
    assert limits_of(path, "") == STANDARD


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        (
            "[limits]\nmax_lifetime_s = 60\ndefault_lifetime_s = 60",
            "[limits]\nmax_lifetime_s = 60\ndefault_lifetime_s = 61",
            "line 3: limits.default_lifetime_s: is above limits.max_lifetime_s = 60. Lower it, or",
        ),
        (
            "[limits]\ndefault_lifetime_s = 86400",
            "[limits]\ndefault_lifetime_s = 86401",
            "line 2: limits.default_lifetime_s: is above limits.max_lifetime_s = 86400.",
        ),
        (
            "[limits]\nmax_lifetime_s = 1",
            "[limits]\nmax_lifetime_s = 0",
            "line 2: limits.max_lifetime_s: must be greater than or equal to 1.",
        ),
        (
            "limits.max_lifetime_s = 3153600000",
            "limits.max_lifetime_s = 3153600001",
            "line 1: limits.max_lifetime_s: must be less than or equal to 3153600000.",
        ),
        ("limits.machines = 0", "limits.machines = -1", "line 1: limits.machines: must be"),
        ("limits.allow_root = false", 'limits.allow_root = "false"', "without quotes"),
        ("[limits]", "[[limits]]", "line 1: limits: cannot be a list. Write a table."),
        ("[limits]", "[limits]\n[zzz]", "line 2: zzz: unknown key."),
        (LOCKED, 'extends = "mine.toml"', "line 1: extends: must be 'locked', 'standard' or"),
        (LOCKED, 'extend = "locked"', "line 1: extend: unknown key. Did you mean extends?"),
        (LOCKED + "[limits]", "[limits]\n" + LOCKED, "unknown key. Move it above every [table]."),
        ("[limits]\nmachines = 1", "machines = 1", "unknown key. Move it under [limits]."),
    ],
)
def test_bad_policy_is_refused(path, good, bad, expected):
    load_policy(write(path, good))
    with pytest.raises(BadFileError, match=re.escape(expected)):
        load_policy(write(path, bad))


def test_documented_defaults_and_example_are_true(path):
    page = DOCS.read_text(encoding="utf-8")
    documented = dict(re.findall(r"^\| `(\w+)` \| `(\w+)` \|", page, re.MULTILINE))
    standard = shipped_policy("standard")
    values = STANDARD | standard.egress.model_dump(exclude={"allow", "rules"})
    assert documented == {
        key: str(value).lower() for key, value in values.items() if value is not None
    }
    first, *others = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert limits_of(path, first)["default_lifetime_s"] == 3600
    assert others
    assert all(load_policy(write(path, example)).policy != standard for example in others)
