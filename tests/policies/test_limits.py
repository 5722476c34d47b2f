import tomllib

import pytest
from pydantic import ValidationError

from policies.limits import Limits, Refusal
from sandbox_core.tenants.policy_file import shipped_policy


def limits(**changes):
    return Limits(**shipped_policy("standard").limits.model_dump() | changes)


def refusal(decision, *args, **kwargs):
    with pytest.raises(Refusal) as caught:
        decision(*args, **kwargs)
    return caught.value.code, str(caught.value)


@pytest.mark.parametrize(("name", "most"), [("vcpus", 4), ("memory_mib", 8192), ("disk_gib", 100)])
def test_size_is_allowed_up_to_its_maximum(name, most):
    size = {"vcpus": 1, "memory_mib": 512, "disk_gib": 1}
    limits().check_size(**size | {name: most})
    assert refusal(limits().check_size, **size | {name: most + 1}) == (
        "policy_denied",
        f"{name} = {most + 1} is refused by limits.max_{name} = {most}. "
        f"Ask for at most {most}, or ask the operator to raise that limit.",
    )


def test_one_refusal_names_every_excess():
    limits().check_size(vcpus=4, memory_mib=8192, disk_gib=100)
    _, message = refusal(limits().check_size, vcpus=8, memory_mib=512, disk_gib=101)
    assert "limits.max_vcpus = 4" in message
    assert "limits.max_disk_gib = 100" in message
    assert "memory" not in message


@pytest.mark.parametrize(
    ("existing", "adding", "remedy"),
    [
        (3, 1, "Destroy 1 machine, or ask the operator to raise that limit to 4."),
        (2, 3, "Destroy 2 machines, or ask the operator to raise that limit to 5."),
        (5, 1, "Destroy 3 machines, or ask the operator to raise that limit to 6."),
        (1, 4, "Ask the operator to raise that limit to 5."),
    ],
)
def test_count_refusal_gives_a_remedy_that_works(existing, adding, remedy):
    code, message = refusal(limits(machines=3).check_count, existing=existing, adding=adding)
    assert code == "limit_reached"
    assert message.endswith(f"existing {existing} is refused by limits.machines = 3. {remedy}")
    limits(machines=existing + adding).check_count(existing=existing, adding=adding)


def test_zero_machines_means_none_rather_than_unlimited():
    limits(machines=1).check_count(existing=0, adding=1)
    assert refusal(limits(machines=0).check_count, existing=0, adding=1)[0] == "limit_reached"


def test_lifetime_has_a_default_and_a_maximum():
    assert [limits().lifetime_s(asked) for asked in (None, 60, 86400)] == [28800, 60, 86400]
    code, message = refusal(limits().lifetime_s, 86401)
    assert code == "policy_denied"
    assert message.startswith("lifetime_s = 86401 is refused by limits.max_lifetime_s = 86400.")


@pytest.mark.parametrize("name", ["persistent", "root"])
def test_each_switch_decides_its_own_check(name):
    off = {"allow_persistent": False, "allow_root": False, "allow_emulated": False}
    getattr(limits(**off | {f"allow_{name}": True}), f"check_{name}")()
    only_this_off = dict.fromkeys(off, True) | {f"allow_{name}": False}
    code, message = refusal(getattr(limits(**only_this_off), f"check_{name}"))
    assert code == "policy_denied"
    assert f"is refused by limits.allow_{name} = false." in message
    assert message.endswith("ask the operator to set that rule to true.")


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ("", {"gvisor", "emulated"}),
        ("allow_emulated = false", set()),
        ("allow_emulated = false\nallow_gvisor = true", {"gvisor"}),
        ("allow_gvisor = false", {"emulated"}),
    ],
)
def test_gvisor_is_allowed_as_emulation_is_unless_the_policy_says(rules, allowed):
    standard = shipped_policy("standard").limits.model_dump(exclude={"allow_gvisor"})
    chosen = Limits(**standard | tomllib.loads(rules))
    chosen.check_boundary("kvm")
    for boundary in ("gvisor", "emulated"):
        assert chosen.allows(boundary) == (boundary in allowed)
        if boundary in allowed:
            chosen.check_boundary(boundary)
        else:
            code, message = refusal(chosen.check_boundary, boundary)
            assert (code, f"limits.allow_{boundary} = false." in message) == ("policy_denied", True)


def test_limits_cannot_be_changed():
    with pytest.raises(ValidationError, match="frozen"):
        limits().max_vcpus = 64
