import itertools
import random

import pytest

from policies.network.access import Access
from policies.network.hosts import MAIL_PORTS
from policies.network.permissions import NetworkPermissions
from policies.network.presets import GITHUB
from policies.network.route import DeniedError
from sandbox_core.tenants.policy_file import shipped_policy


def reaches(access, host, port=443):
    try:
        access.route(host, port)
    except DeniedError:
        return False
    return True


@pytest.mark.parametrize("empty", [{"allow": []}, {"offer": []}, {"ceiling": []}])
@pytest.mark.parametrize("host", ["example.com", "github.com", "mirror.example.com"])
def test_any_empty_list_denies_everything(access_of, empty, host):
    lists = {"allow": ["*"], "offer": ["*"], "ceiling": ["*"]}
    access_of(**lists).check_name(host)
    assert reaches(access_of(**lists), host)
    assert not reaches(access_of(**lists | empty), host)
    with pytest.raises(DeniedError):
        access_of(**lists | empty).check_name(host)


@pytest.mark.parametrize(
    ("entry", "reached", "denied"),
    [
        ("example.com", ("example.com", 80), ("example.com", 8080)),
        ("example.com", ("example.com", 443), ("www.example.com", 443)),
        ("db.example.com:5432", ("db.example.com", 5432), ("db.example.com", 443)),
        ("*.example.com", ("a.b.example.com", 443), ("example.com", 443)),
        ("*.example.com", ("a.example.com", 443), ("badexample.com", 443)),
        ("*", ("example.com", 22), ("192.0.2.1", 443)),
        ("192.0.2.1", ("192.0.2.1", 443), ("192.0.2.10", 443)),
        ("@github", ("github.com", 443), ("github.com", 22)),
        ("@github", ("api.github.com", 443), ("uploads.github.com", 443)),
    ],
)
def test_entry_allows_its_own_hosts_and_ports(access_of, entry, reached, denied):
    access = access_of([entry], ["*"])
    access.check_name(reached[0])
    assert reaches(access, *reached)
    assert not reaches(access, *denied)


@pytest.mark.parametrize("port", sorted(MAIL_PORTS))
def test_mail_port_opens_only_by_name_in_every_list(access_of, port):
    named = [f"smtp.example.com:{port}"]
    assert reaches(access_of(named), "smtp.example.com", port)
    assert not reaches(access_of(["*"], named), "smtp.example.com", port)
    with pytest.raises(DeniedError, match="only a host's own entry opens a mail port"):
        access_of(named, ["*"]).route("smtp.example.com", port)


def test_name_is_known_only_if_the_lists_share_a_port(access_of):
    access_of(["*"], ["db.example.com:5432"]).check_name("db.example.com")
    with pytest.raises(DeniedError):
        access_of(["db.example.com:22"], ["db.example.com:5432"]).check_name("db.example.com")


def test_mirror_gets_its_privileges_only_from_a_preset_in_the_policy(access_of):
    assert access_of(["@pip"]).route("mirror.example.com", 443).sources
    assert not reaches(access_of(["@pip"], ["mirror.example.com"]), "mirror.example.com")
    assert not access_of(["mirror.example.com"]).route("mirror.example.com", 443).sources


def test_approval_holds_until_ask_is_turned_off(access_of):
    lists = {"allow": ["example.com"], "offer": []}
    assert reaches(access_of(**lists, approved=["example.com"]), "example.com")
    assert not reaches(access_of(**lists), "example.com")
    assert not reaches(
        access_of(**lists, approved=["example.com"], more="ask = false"), "example.com"
    )


def test_tightened_policy_binds_a_machine_that_has_more(access_of):
    access = access_of(["*"], ["a.example.com"])
    assert reaches(access, "a.example.com")
    assert not reaches(access, "b.example.com")
    assert not reaches(access, "github.com")


def test_most_specific_pin_applies_and_allows_nothing(access_of):
    pins = '[upstream.pin]\n"*.example.com" = "10.0.0.1"\n"a.example.com:443" = "10.0.0.2:8443"'
    access = access_of(["a.example.com", "example.org"], more=pins)
    assert access.route("a.example.com", 443).pin == ("10.0.0.2", 8443)
    assert access.route("a.example.com", 80).pin == ("10.0.0.1", 80)
    assert access.route("example.org", 443).pin is None
    assert not reaches(access, "b.example.com")


@pytest.mark.parametrize(
    ("lists", "host", "expected"),
    [
        (
            {"offer": ["*"]},
            "example.com",
            'set_egress(machine="box", allow=["@npm", "example.com"])',
        ),
        ({"offer": ["*"]}, "github.com", 'allow=["@npm", "@github"]'),
        ({"offer": ["example.com:443"]}, "example.com", 'allow=["example.com:443"]'),
        ({}, "example.com", "which asks the user. For good: `firecell policy allow example.com`"),
        (
            {"more": "ask = false", "tenant": "acme"},
            "example.com",
            "operator to run `firecell policy allow --tenant acme",
        ),
        ({"offer": ["*"], "ceiling": ["@npm"]}, "example.com", "Create another machine"),
    ],
)
def test_denial_names_the_narrowest_way_out(access_of, lists, host, expected):
    with pytest.raises(DeniedError) as caught:
        access_of(["@npm"], **lists).route(host, 443)
    assert expected in caught.value.remedy


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("name", "hosts"),
    [("locked", []), ("standard", ["github.com"]), ("open", ["github.com", "example.com"])],
)
def test_shipped_policies(name, hosts, local):
    policy = shipped_policy(name, local=local)
    access = Access(policy, NetworkPermissions(allow=("*",)), {"@github": GITHUB}, "local", "box")
    assert [host for host in ("github.com", "example.com") if reaches(access, host)] == hosts
    assert policy.egress.ask == policy.ingress.allow == (local and name != "locked")
    assert (policy.networks.allow, policy.upstream.pin) == ((), {})


HOSTS = [
    "example.com",
    "a.example.com",
    "b.a.example.com",
    "example.org",
    "github.com",
    "192.0.2.1",
]
PORTS = [22, 25, 80, 443]
ENTRIES = [
    "@github",
    "*",
    "*:22",
    "*:443",
    *(
        host + port
        for host in [*HOSTS, "*.example.com", "*.a.example.com"]
        for port in ("", ":22", ":25", ":443")
    ),
]


def within(entries, host, port, *, is_ceiling, by_preset):
    """Written apart from Pattern, so that the two can disagree."""
    labels = host.split(".")
    names = [host, *(f"*.{'.'.join(labels[start:])}" for start in range(1, len(labels)))]
    fitting = {f"{name}:{port}" for name in names} | (set(names) if port in (80, 443) else set())
    if port != 25 and (is_ceiling or host != "192.0.2.1"):
        fitting |= {"*", f"*:{port}"}
    if by_preset and (host, port) == ("github.com", 443):
        fitting.add("@github")
    return bool(fitting & set(entries))


@pytest.mark.parametrize("seed", range(3))
def test_what_is_allowed_is_within_the_list_and_both_ceilings(access_of, seed):
    chance, outcomes = random.Random(seed), set()
    for _ in range(40):
        allow, offer, ceiling = (chance.sample(ENTRIES, chance.randint(0, 14)) for _ in range(3))
        access = access_of(allow, offer, ceiling=ceiling)
        for host, port in itertools.product(HOSTS, PORTS):
            by_entry, by_any = (
                all(
                    within(entries, host, port, is_ceiling=entries is not allow, by_preset=preset)
                    for entries in (allow, offer, ceiling)
                )
                for preset in (False, True)
            )
            allowed = reaches(access, host, port)
            case = (allow, offer, ceiling, host, port)
            assert by_entry <= allowed <= by_any, case
            # More than a preset's reads needs an entry in every list.
            assert not allowed or bool(access.route(host, port).entries) == by_entry, case
            outcomes.add(allowed)
    assert outcomes == {True, False}
