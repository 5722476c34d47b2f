import pytest

from sandbox_core.home import Home, cache_directory, link_usual_places


@pytest.fixture(autouse=True)
def moved(tmp_path, monkeypatch):
    monkeypatch.delenv("FIRECELL_HOME")
    monkeypatch.delenv("FIRECELL_CACHE")
    for name in ("HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


def test_a_process_without_the_xdg_variables_finds_the_same_places(monkeypatch):
    places = Home.from_environment(), cache_directory()
    link_usual_places(places[0])
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert (Home.from_environment(), cache_directory()) == places


def test_a_home_in_the_usual_place_stays(tmp_path):
    (usual := tmp_path / "HOME/.local/state/firecell").mkdir(parents=True)
    link_usual_places(Home.from_environment())
    assert not usual.is_symlink()


def test_a_home_that_was_chosen_by_name_does_not_become_the_usual_one(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_HOME", str(tmp_path / "trial"))
    link_usual_places(Home.from_environment())
    assert not (tmp_path / "HOME/.local").exists()
