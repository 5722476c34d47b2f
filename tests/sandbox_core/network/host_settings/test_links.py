import pytest

from sandbox_core.network.host_settings.links import source_for_link
from sandbox_core.network.host_settings.urls import parse_url

INDEX = parse_url("https://me:hunter@a.test/repo/simple/")


@pytest.mark.parametrize(
    "link",
    [
        *("http://localhost/x", "http://x.localhost/x", "http://127.0.0.9/x", "http://0.0.0.0/x"),
        *("http://[::1]/x", "http://[::ffff:127.0.0.1]/x", "http://localhost.firecell.internal/x"),
        *(
            "http://169.254.169.254/x",
            "http://100.100.100.200/x",
            "http://metadata.google.internal/",
        ),
        *("https://a.test/", "https://a.test//x", "https://a.test/repo/%2e%2e/x"),
    ],
)
def test_what_a_link_may_not_add(link):
    assert source_for_link(INDEX, parse_url(link)) is None


@pytest.mark.parametrize(
    ("link", "prefix", "has_token"),
    [
        ("https://a.test/repo/packages/x.whl", "/repo/", True),
        ("https://a.test/files/1/x.whl", "/files/", True),
        ("http://a.test/repo/x.whl", "/", False),
        ("https://a.test:8443/repo/x.whl", "/", False),
        ("https://you:theirs@10.0.0.1/x.whl", "/", False),
    ],
)
def test_the_token_stays_with_its_origin(link, prefix, has_token):
    source = source_for_link(INDEX, parse_url(link))
    assert source.path_prefix == prefix
    assert source.authorization == (INDEX.authorization if has_token else None)


def test_a_link_widens_the_prefix_no_more_than_it_must():
    index = parse_url("https://a.test/store/api/pypi/all/simple/")
    assert source_for_link(index, parse_url("https://a.test/store/all/x.whl")).path_prefix == (
        "/store/all/"
    )
