import pytest

from policies.network.route import DeniedError, RequestSummary

API = "api.example.com"


def rule(keys="", host=API):
    return f'[[egress.rules]]\nhost = "{host}"\n{keys}\n'


@pytest.mark.parametrize(
    "ask",
    [
        RequestSummary("POST", "/v1/a"),
        RequestSummary("get", "/v1/a"),
        RequestSummary("GET", "/upload"),
        RequestSummary("GET", "/v2/a"),
        RequestSummary("GET", "/v1/../v2/a"),
        RequestSummary("GET", "/v1/%2e%2e/v2/a"),
        RequestSummary("GET", "/v1/a", overrides=True),
    ],
)
def test_request_must_match_one_rule_whole(access_of, ask):
    rules = rule('methods = ["GET"]\npaths = ["/v1/*"]') + rule(
        'methods = ["POST"]\npaths = ["/upload"]'
    )
    route = access_of([API], more=rules).route(API, 443)
    route.admit(RequestSummary("GET", "/v1/a%2Fb"))
    route.admit(RequestSummary("POST", "/upload", has_body=True))
    with pytest.raises(DeniedError, match=r"allow only GET on /v1/\*; POST on /upload"):
        route.admit(ask)
    access_of([API]).route(API, 443).admit(ask)


@pytest.mark.parametrize("key", ["methods", "paths"])
def test_empty_list_in_a_rule_matches_nothing(access_of, key):
    access_of([API], more=rule()).route(API, 443).admit(RequestSummary("GET", "/"))
    with pytest.raises(DeniedError, match="nothing"):
        access_of([API], more=rule(f"{key} = []")).route(API, 443).admit(RequestSummary("GET", "/"))


def test_rules_for_the_most_specific_host_win(access_of):
    methods = {"*": "A", "*.example.com": "B", "*.b.example.com": "C", API: "D", f"{API}:8443": "E"}
    rules = "".join(rule(f'methods = ["{method}"]', host) for host, method in methods.items())
    access = access_of(["*"], more=rules)
    targets = [
        ("example.com", 443),
        ("a.example.com", 443),
        ("a.b.example.com", 80),
        (API, 22),
        (API, 8443),
    ]
    assert [[r.methods for r in access.route(*each).rules] for each in targets] == [
        [(method,)] for method in methods.values()
    ]


def test_rule_for_every_host_binds_addresses_too(access_of):
    route = access_of(["192.0.2.1"], more=rule('methods = ["GET"]', "*")).route("192.0.2.1", 80)
    route.admit(RequestSummary("GET", "/"))
    with pytest.raises(DeniedError):
        route.admit(RequestSummary("PUT", "/"))


@pytest.mark.parametrize(
    "ask",
    [
        RequestSummary("POST", "/a/b.git/git-receive-pack", has_body=True),
        RequestSummary("GET", "/a/b.git/info/refs", "service=git-receive-pack"),
        RequestSummary("POST", "/a/b/issues/git-upload-pack", has_body=True),
        RequestSummary("POST", "/../b/git-upload-pack", has_body=True),
        RequestSummary("PUT", "/a/b.git/git-upload-pack"),
        RequestSummary("DELETE", "/a/b"),
        RequestSummary("GET", "/a/b", has_body=True),
        RequestSummary("GET", "/a/b", overrides=True),
        RequestSummary("GET", "/a/b", websocket=True),
    ],
)
def test_github_allows_a_clone_and_no_write(access_of, ask):
    route = access_of(["@github"]).route("github.com", 443)
    assert route.admit(RequestSummary("GET", "/a/b.git/info/refs", "service=git-upload-pack"))
    assert route.admit(RequestSummary("POST", "/a/b.git/git-upload-pack", has_body=True))
    with pytest.raises(DeniedError, match="presets are read-only"):
        route.admit(ask)


def test_naming_github_allows_a_push(access_of):
    route = access_of(["@github", "github.com"]).route("github.com", 443)
    assert route.admit(RequestSummary("POST", "/a/b.git/git-receive-pack", has_body=True)) is None


@pytest.mark.parametrize(
    "ask",
    [
        RequestSummary("PUT", "/pypi/a"),
        RequestSummary("GET", "/npm/a"),
        RequestSummary("GET", "/pypi/../admin"),
        RequestSummary("POST", "/pypi/a/git-upload-pack"),
    ],
)
def test_token_of_a_mirror_goes_only_with_reads_of_its_own_paths(access_of, ask):
    preset = access_of(["@pip"]).route("mirror.example.com", 443)
    assert preset.admit(RequestSummary("HEAD", "/pypi/a")).authorization
    with pytest.raises(DeniedError):
        preset.admit(ask)
    assert (
        access_of(["@pip", "mirror.example.com"]).route("mirror.example.com", 443).admit(ask)
        is None
    )


def test_rules_bind_presets_too(access_of):
    rules = rule('paths = ["/acme/*"]', "github.com")
    route = access_of(["@github"], more=rules).route("github.com", 443)
    assert route.admit(RequestSummary("GET", "/acme/a"))
    with pytest.raises(DeniedError, match=r"egress\.rules"):
        route.admit(RequestSummary("GET", "/other/a"))


@pytest.mark.parametrize(
    "rules", ["", rule(), rule('websocket = true\npaths = ["/other"]') + rule('paths = ["/ws"]')]
)
def test_websocket_is_off_unless_granted(access_of, rules):
    ask = RequestSummary("GET", "/ws", websocket=True)
    access_of([API], more=rule("websocket = true")).route(API, 443).admit(ask)
    access_of(["*"]).route(API, 443).admit(ask)
    with pytest.raises(DeniedError, match="websocket = true"):
        access_of([API], more=rules).route(API, 443).admit(ask)


@pytest.mark.parametrize(
    ("allow", "offer", "rules", "target", "passes_tls", "any_protocol"),
    [
        ([API], None, "", (API, 443), False, False),
        ([f"{API}:443"], None, "", (API, 443), False, False),
        ([API], ["*"], "", (API, 443), False, False),
        (["*"], [API], "", (API, 443), False, False),
        (["*"], None, "", (API, 443), True, True),
        (["*"], None, rule('methods = ["GET"]'), (API, 22), False, False),
        (["*"], None, "", ("mirror.example.com", 443), False, False),
        ([f"{API}:5432"], None, "", (API, 5432), False, True),
        ([API], None, rule("passthrough = true"), (API, 443), True, False),
        ([f"{API}:443"], None, rule("passthrough = true"), (API, 443), True, True),
        ([API], None, rule("passthrough = true") + rule(), (API, 443), False, False),
        (["@github"], None, rule("passthrough = true", "*"), ("github.com", 443), False, False),
        (["@apt"], None, "", ("apt.example.com", 3142), False, False),
    ],
)
def test_what_goes_unread(access_of, allow, offer, rules, target, passes_tls, any_protocol):
    route = access_of(allow, offer, rules).route(*target)
    assert (route.passes_tls_through, route.carries_any_protocol) == (passes_tls, any_protocol)
