import pytest

from policies.network.advice import warnings


@pytest.mark.parametrize(
    ("risky", "safe", "expected"),
    [
        ("*", "@github", "to anyone"),
        ("*:443", "example.com:443", "to anyone"),
        ("*.com", "*.example.com", "strangers"),
        ("*.co.uk", "*.example.co.uk", "strangers"),
        ("*.s3.amazonaws.com", "example.s3.amazonaws.com", "strangers"),
        ("*.github.io", "*.examplegithub.io", "strangers"),
    ],
)
def test_entry_that_strangers_can_be_behind(policy_of, risky, safe, expected):
    [warning] = warnings(policy_of(f"egress.allow = {[safe, risky]}"))
    assert f"has {risky}, " in warning
    assert expected in warning


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('host = "example.com"', None),
        ('host = "example.com:443"', None),
        ('host = "db.example.com"', None),
        ('host = "*"', None),
        ('host = "github.com"', None),
        ('host = "exampel.com"', "does not name"),
        ('host = "db.example.com:5433"', "does not name"),
        ('host = "example.com"\npassthrough = true', "unread"),
    ],
)
def test_rule_that_limits_nothing(policy_of, keys, expected):
    allow = ["@github", "example.com", "db.example.com:5432"]
    found = list(warnings(policy_of(f"egress.allow = {allow}\n[[egress.rules]]\n{keys}")))
    assert len(found) == bool(expected)
    assert all(expected in each for each in found)
