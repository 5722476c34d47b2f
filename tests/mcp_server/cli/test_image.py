"""What the image commands do with no daemon."""

import json

import pytest

from sandbox_core.images import custom


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("build ../a --package make", "lower-case letters"),
        ("build a", "at least one"),
        ("build base --package make", "is built in"),
        ("build a --package $(reboot)", "no package's name"),
        ("build a --package=-oAPT::x=y", "no package's name"),
        ("build a --script absent", "does not exist"),
        ("build a --package make --egress example.com/a", "has a path"),
        ("import full example.com/a", "is built in"),
        ("remove full -y", "is built in"),
        ("remove absent -y", "no image `absent`"),
    ],
)
def test_mistake_is_caught_before_any_work(firecell, command, cause):
    done = firecell("image", *command.split())
    assert (bool(done.code), cause in done.err) == (True, True), done.err


def test_images_are_listed_and_removed_by_tenant(firecell, home):
    home.images("other").mkdir(parents=True)
    (home.images("other") / "mine.img").write_bytes(bytes(10))

    def sizes(*flags):
        listed = json.loads(firecell("image", "list", "--json", *flags).out)["images"]
        return {each["name"]: each["size_bytes"] for each in listed}

    assert sizes() == {"base": None, "full": None, "data": None}
    assert "Add --yes" in firecell("image", "remove", "mine", "--tenant=other").err
    assert sizes("--tenant=other")["mine"] == 10
    assert "on first use" in firecell("image", "list", "--tenant=other").out
    assert firecell("image", "remove", "mine", "--tenant=other", "-y").code == 0
    assert "mine" not in sizes("--tenant=other")


def test_an_image_of_your_own_named_data_takes_the_place_of_ours(firecell, home):
    home.images("local").mkdir(parents=True)
    (home.images("local") / "data.img").write_bytes(bytes(10))
    assert [custom.is_built_in(home, tenant, "data") for tenant in ("local", "other")] == [
        False,
        True,
    ]
    assert json.loads(firecell("image", "list", "--json").out)["images"][-1]["size_bytes"] == 10
    assert firecell("image", "remove", "data", "-y").code == 0
    assert "is built in" in firecell("image", "remove", "data", "-y").err
