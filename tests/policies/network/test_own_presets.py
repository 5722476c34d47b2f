import pytest

from policies.limits import Refusal
from policies.network import advice
from policies.network.permissions import NeedsApproval, NetworkPermissions
from policies.network.route import DeniedError, RequestSummary
from policies.toml_file import BadFileError

FILES = "files.example.com"
GEMS = f'[presets.gems]\nurls = ["https://{FILES}/team", "http://{FILES}:8080/"]\n'


@pytest.mark.parametrize("egress", [("@gems",), ("*",)])
def test_it_opens_its_urls_with_no_login_and_no_private_address(access_of, egress):
    access = access_of(egress, more=GEMS)
    for port, path in ((443, "/team"), (443, "/team/a.gem"), (8080, "/any")):
        source = access.route(FILES, port).admit(RequestSummary("GET", path))
        assert (source.is_mirror, source.signs_in, source.redirects_join) == (False, False, None)


@pytest.mark.parametrize(
    "summary",
    [
        RequestSummary("GET", "/team-of-strangers/a"),
        RequestSummary("GET", "/team/../a"),
        RequestSummary("GET", "/team/a", tls=False),
        RequestSummary("PUT", "/team/a"),
    ],
)
def test_it_opens_nothing_else(access_of, summary):
    with pytest.raises(DeniedError, match="only a preset"):
        access_of(("@gems",), more=GEMS).route(FILES, 443).admit(summary)


def test_one_that_names_a_mirror_gets_none_of_its_rights(access_of):
    more = '[presets.own]\nurls = ["https://mirror.example.com/pypi/"]'
    route = access_of(("@own",), ["@own", "@pip"], more).route("mirror.example.com", 443)
    source = route.admit(RequestSummary("GET", "/pypi/a"))
    assert (source.authorization, source.is_mirror) == (None, False)


def test_a_denial_names_it(access_of):
    with pytest.raises(DeniedError, match=r'allow=\["@gems"\]'):
        access_of((), ["@gems"], GEMS).route(FILES, 443)


def test_it_is_not_on_offer_until_it_is_allowed(policy_of):
    policy = policy_of(GEMS)
    assert "until egress.allow has @gems" in next(advice.warnings(policy))
    with pytest.raises(NeedsApproval):
        NetworkPermissions().with_egress(["@gems"], policy, "local")


@pytest.mark.parametrize("extends", ["standard", "open"])
def test_nobody_is_asked_about_a_preset_that_does_not_exist(policy_of, extends):
    policy = policy_of(f'extends = "{extends}"\n{GEMS}')
    with pytest.raises(Refusal, match=r"@gem is not a preset\. Use @gems\.") as caught:
        NetworkPermissions().with_egress(["@gem"], policy, "local")
    assert not isinstance(caught.value, NeedsApproval)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gems", "pip", "line 1: presets.pip: is built in"),
        ("gems", '"@gems"', "with no @"),
        ("urls", "url", "Did you mean urls?"),
        ("https://", "", "line 2: presets.gems.urls[0]: is not an http"),
        ("https://", "https://me:hunter2@", "holds a user name or password"),
        ("https://", "https://*.", "wildcard"),
        ("/team", "/team/*", "wildcard"),
        ("/team", "/team?key=hunter2", "leave out any query"),
        ("/team", "/team/../", "is not a path"),
        (":8080", ":25", "mail"),
        ("[presets", "egress.allow = ['@jems']\n[presets", "Use @gems, or define it in"),
    ],
)
def test_a_mistake_gets_a_remedy(policy_of, old, new, message):
    with pytest.raises(BadFileError) as caught:
        policy_of(GEMS.replace(old, new))
    assert message in str(caught.value)
    assert "hunter" not in str(caught.value)
