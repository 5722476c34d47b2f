import pytest

from policies.network.paths import is_ambiguous, matches


@pytest.mark.parametrize(
    "tail",
    [
        "..",
        "../a",
        "./a",
        "%2e%2E/a",
        ".%2e/a",
        "%252e%252e/a",
        "..%2Fa",
        "a%2f..%2fb",
        "..;/a",
        "..%5ca",
        "a\\b",
        "..%20/a",
        "..%00",
        "a#b",
    ],
)
def test_path_that_a_server_might_resolve_elsewhere_is_ambiguous(tail):
    assert is_ambiguous(f"/v1/{tail}")


@pytest.mark.parametrize(
    "tail", ["", "@scope%2Fname", ".well-known/a", "a..b", "v1...v2", "a.", "%"]
)
def test_ordinary_path_is_not(tail):
    assert not is_ambiguous(f"/v1/{tail}")


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("/v1", "/v1", "/v1/"),
        ("/v1/*", "/v1/a/b", "/v1"),
        ("/v1/*", "/v1/", "/V1/a"),
        ("/v1/*", "/v1/a%2Fb", "/v1%2Fa"),
        ("/*/issues/*", "/a/b/issues/1", "/issues/1"),
        ("/a*a", "/aa", "/a"),
        ("/*ab*b", "/abb", "/ab"),
        ("/[a].", "/[a].", "/ax"),
    ],
)
def test_only_a_star_is_special(pattern, matching, other):
    assert matches(pattern, matching)
    assert not matches(pattern, other)


@pytest.mark.timeout(10)
def test_many_stars_do_not_backtrack():
    assert not matches("/" + "*a" * 50 + "*b", "/" + "a" * 30_000)
