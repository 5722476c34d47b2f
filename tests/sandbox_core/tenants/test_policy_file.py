"""Which policy is in force, whatever happens to its file. A new `PolicyFile` is a new process."""

import errno
import os
import shutil

import pytest

from policies.toml_file import BadFileError
from sandbox_core.home import Home
from sandbox_core.tenants.policy_file import PolicyFile, shipped_policy, tenants_with_a_policy

LOCKED = '# For hostile code.\nextends = "locked"\n'
OPEN = 'extends = "open"\n'
TYPO = "[limits]\nmachins = 1"
OWN = """\
extends = "standard"
[limits]
machines = 10
allow_root = false

[egress]
allow = ["api.example.com"]

[[egress.rules]]
host = "api.example.com"
methods = ["GET"]

[[egress.rules]]
host = "api.example.com"
methods = ["POST"]
paths = ["/search"]

[credentials.search]
provider = "static"
from_file = "/etc/search.key"
env = "TOKEN"
hosts = ["api.example.com"]
methods = ["GET"]
"""


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    home.policies.mkdir(parents=True)
    return home


@pytest.fixture
def file(home):
    return PolicyFile(home, "acme")


def shipped(name):
    return shipped_policy(name, local=False)


def after(file, text):
    file.path.write_text(text)
    return file.current().policy


def after_a_restart(home):
    return PolicyFile(home, "acme").current().policy


def replace_by_link(path):
    path.unlink()
    path.symlink_to(path.with_name("nowhere"))


def replace_by_directory(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("text", [None, "", "# Nothing yet.\n", "[limits]\n"])
def test_a_tenant_that_never_had_a_policy_has_standard_until_it_gets_one(home, file, text):
    if text is not None:
        file.path.write_text(text)
    assert (file.check().policy, after_a_restart(home)) == (shipped("standard"),) * 2
    assert after(file, LOCKED) == shipped("locked")


def test_an_unchanged_file_is_not_parsed_again(file):
    assert after(file, LOCKED) is file.current().policy


def test_an_edit_with_the_same_size_and_timestamp_applies(file):
    for machines in range(10):
        file.path.write_text(f"limits.machines = {machines}")
        os.utime(file.path, ns=(0, 0))
        assert file.current().policy.limits.machines == machines


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text(""), "sets nothing"),
        (lambda path: path.write_text(LOCKED[:9]), "sets nothing"),
        (lambda path: path.write_text("\ufeff\n[limits]\n[egress]\n"), "sets nothing"),
        (lambda path: path.write_text("\0" * len(LOCKED)), "NUL bytes"),
        (lambda path: path.write_text(TYPO), "line 2: limits.machins: unknown key"),
        (lambda path: path.unlink(), "no such file"),
        (lambda path: shutil.rmtree(path.parent), "no such file"),
        (replace_by_link, "leads nowhere"),
        (replace_by_directory, "not a regular file"),
    ],
)
def test_a_damaged_file_leaves_the_last_good_policy_also_after_a_restart(home, file, damage, cause):
    after(file, LOCKED)
    damage(file.path)
    for reader in (file, file, PolicyFile(home, "acme")):
        assert reader.current().policy == shipped("locked")
        assert cause in reader.problem
    assert tenants_with_a_policy(home) == {"acme"}

    shutil.rmtree(home.policies, ignore_errors=True)
    home.policies.mkdir()
    assert (after(file, 'extends = "standard"'), file.problem) == (shipped("standard"), None)


def test_wherever_a_file_is_cut_it_allows_no_more(home, file):
    for size in range(len(OWN)):
        after(file, OWN)
        file.path.write_text(OWN[:size])
        policy = after_a_restart(home)
        assert (policy.limits.allow_root, policy.egress.allow) == (False, ("api.example.com",))
        assert policy.limits.machines == 10
        assert not any(rule.admits("POST", "/other") for rule in policy.egress.rules)
        assert policy.egress.rules
        assert all(each.methods == ("GET",) for each in policy.credentials.values())


def test_removing_the_last_lines_takes_effect_if_that_only_takes_away(file):
    after(file, OWN)
    assert after(file, OWN.partition("[credentials")[0]).credentials == {}
    assert len(after(file, OWN.rpartition("[[egress.rules]]")[0]).egress.rules) == 1
    after(file, f"{LOCKED}[limits]\nallow_persistent = true\nmax_vcpus = 16\n")
    assert (after(file, LOCKED), file.problem) == (shipped("locked"), None)


def test_removing_the_last_lines_to_allow_more_needs_a_new_last_line(file):
    after(file, f"{LOCKED}limits.total_vcpus = 2\n")
    assert after(file, LOCKED).limits.total_vcpus == 2
    assert "end the file with a new comment" in file.problem
    assert (after(file, f"{LOCKED}# No total.\n"), file.problem) == (shipped("locked"), None)


def test_a_process_falls_back_on_what_another_saw_last(home, file):
    after(file, OPEN)
    after(PolicyFile(home, "acme"), LOCKED)
    assert after(file, TYPO) == shipped("locked")


def test_a_bad_file_with_no_good_one_before_it_leaves_no_policy(file):
    file.path.write_text("nonsense")
    for _ in range(2):
        with pytest.raises(BadFileError) as caught:
            file.current()
        assert file.problem == str(caught.value)
    assert (after(file, LOCKED), file.problem) == (shipped("locked"), None)


def test_a_dangling_link_to_the_directory_is_not_a_missing_file(home, file, tmp_path):
    home.policies.rmdir()
    home.policies.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BadFileError, match="leads nowhere"):
        file.current()
    (tmp_path / "elsewhere").mkdir()
    assert after(file, LOCKED) == shipped("locked")


def test_an_unreadable_file_is_not_a_missing_file(file, monkeypatch):
    def deny(*args):
        raise PermissionError(errno.EACCES, "Permission denied")

    file.path.write_text(LOCKED)
    # File modes would not stop root, who often runs these tests.
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        with pytest.raises(BadFileError, match=r"cannot be read \(Permission denied\)"):
            file.current()
    assert file.current().policy == shipped("locked")


def test_a_copy_that_cannot_be_written_never_brings_an_earlier_version_back(home, file):
    after(file, OPEN)
    (draft := file.copy.with_name(".acme.toml.draft")).symlink_to("/dev/full")
    assert after(file, LOCKED) == after(file, "") == shipped("locked")
    with pytest.raises(BadFileError, match="sets nothing"):
        after_a_restart(home)

    draft.unlink()
    after(file, LOCKED)
    file.path.unlink()
    assert after_a_restart(home) == shipped("locked")


def test_a_damaged_copy_is_no_way_to_standard(home, file):
    after(file, LOCKED)
    file.copy.write_text("nonsense")
    file.path.unlink()
    with pytest.raises(BadFileError, match="no such file"):
        after_a_restart(home)


def test_a_later_tenant_of_the_same_name_inherits_nothing(home, file):
    after(file, OPEN)
    PolicyFile(home, "acme").remove()
    assert tenants_with_a_policy(home) == set()
    with pytest.raises(BadFileError):
        after(file, TYPO)
    file.path.unlink()
    assert file.check().policy == shipped("standard")
