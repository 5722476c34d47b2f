import pytest

from sandbox_core.config import load_config
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home

TOKEN = "Zk3vQ9xT1bLw8RyN2cHd"


def mirror_of(home, url):
    home.config.write_text(f'debian_mirror = "{url}"\n')
    return load_config(home).debian_mirror


@pytest.mark.parametrize(
    "path", ["debian", "archive/debian/20300101T000000Z", "debian-proxy-remote"]
)
def test_a_mirror_may_have_any_ordinary_path(tmp_path, path):
    url = f"https://example.com/{path}"
    assert mirror_of(Home(tmp_path), url) == url


@pytest.mark.parametrize(
    "place", ["example.com/{}/debian", "me:{}@example.com/debian", "example.com/debian?key={}"]
)
def test_a_mirror_with_a_secret_is_refused_without_showing_it(tmp_path, place):
    with pytest.raises(FirecellError, match=r"line 1: debian_mirror: .* Give a mirror") as caught:
        mirror_of(Home(tmp_path), f"https://{place.format(TOKEN)}")
    assert TOKEN not in str(caught.value)
