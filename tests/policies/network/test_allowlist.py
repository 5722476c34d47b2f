import pytest

from policies.network.allowlist import Allowlist, check_preset, parse_entry
from policies.network.hosts import BadHostError
from policies.network.presets import PRESET_NAMES


@pytest.mark.parametrize(
    ("typed", "entry"),
    [
        (" @PIP ", "@pip"),
        ("HTTPS://Example.COM./", "example.com"),
        ("faß.example", "xn--fa-hia.example"),
    ],
)
def test_entry_has_one_spelling(typed, entry):
    assert parse_entry(typed) == entry


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("@gihub", r"Use @github$"),
        ("@x", "@apt or @cargo"),
        ("@", "After the @"),
        ("", "not a host"),
    ],
)
def test_bad_entry_gets_a_remedy(typed, cause):
    with pytest.raises(BadHostError, match=cause):
        check_preset(parse_entry(typed), PRESET_NAMES)


@pytest.mark.parametrize(
    ("ceiling", "within", "beyond"),
    [
        (["example.com"], "example.com:443", "example.com:22"),
        (["example.com:443"], "example.com:443", "example.com"),
        (["example.com:80", "example.com:443"], "example.com", "*.example.com"),
        (["*.example.com"], "a.b.example.com", "example.com"),
        (["*.example.com"], "*.a.example.com", "badexample.com"),
        (["*.a.example.com"], "*.a.example.com", "*.example.com"),
        (["*.example.com"], "*.example.com:80", "*"),
        (["*:443"], "example.com:443", "*"),
        (["*:443"], "*:443", "@pip"),
        (["*"], "@pip", "example.com:25"),
        (["*"], "192.0.2.1:22", "*.example.com:587"),
        (["@github"], "@github", "github.com"),
        (["github.com"], "github.com", "@github"),
    ],
)
def test_ceiling_covers_only_what_is_no_wider(ceiling, within, beyond):
    assert Allowlist(ceiling).covers(within)
    assert not Allowlist(ceiling).covers(beyond)
    assert not Allowlist([]).covers(within)


def test_most_specific_entry_is_the_one_that_matches():
    entries = ["a.b.example.com:443", "a.b.example.com", "*.b.example.com", "*.example.com", "*"]
    for start, expected in enumerate(entries):
        assert str(Allowlist(entries[start:][::-1]).matching("a.b.example.com", 443)) == expected
