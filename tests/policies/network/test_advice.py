import pytest

from policies.network.advice import warnings


@pytest.mark.parametrize(
    ("risky", "safe", "expected"),
    [
        ("*", "@github", "to anyone"),
        ("*:443", "example.com:443", "to anyone"),
        ("pip", "@pip", "The preset is @pip"),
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
        ('host = "*.example.com"', None),
        ('host = "*:5432"', None),
        ('host = "*.exampel.com"', "does not name"),
        ('host = "*.example.com:443"', "does not name"),
        ('host = "exampel.com"', "does not name"),
        ('host = "db.example.com:5433"', "does not name"),
        ('host = "example.com:443"\nmethods = ["GET"]', "leaves port 80"),
        ('host = "example.com"\nmethods = ["GET"]', None),
        ('host = "example.com"\npassthrough = true', "unread"),
    ],
)
def test_rule_that_limits_nothing(policy_of, keys, expected):
    allow = ["@github", "example.com", "db.example.com:5432"]
    found = list(warnings(policy_of(f"egress.allow = {allow}\n[[egress.rules]]\n{keys}")))
    assert len(found) == bool(expected)
    assert all(expected in each for each in found)


@pytest.mark.parametrize(
    ("entry", "pin", "expected"),
    [
        ("db.example.com:5432", "db.example.com:5432", None),
        ("db.example.com:443", "db.example.com", None),
        ("*.example.com", "db.example.com:80", None),
        ("@pip", "mirror.example.com", None),
        ("db.example.com:5432", "db.example.com", "for ports 80 and 443 only"),
        ("*.example.com", "db.example.com:5432", "for port 5432 only"),
    ],
)
def test_pin_for_another_port_than_the_allowed_one(policy_of, entry, pin, expected):
    policy = policy_of(f"egress.allow = {[entry]}\nupstream.pin.{pin!r} = '10.0.0.5'")
    found = list(warnings(policy))
    assert len(found) == bool(expected)
    assert all(expected in each for each in found)
