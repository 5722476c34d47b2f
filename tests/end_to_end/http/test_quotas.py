"""Quotas, usage, and a host that is full."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosted import SMALL, eventually, new_token, refusal, serve, set_policy


def at_once(count, call):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: call(), range(count)))


def create(client, **arguments):
    return client.post("/v1/machines", json=SMALL | arguments)


def test_thirty_creates_at_once_against_a_quota_of_five_give_five(served, acme):
    set_policy(served.sandbox, "acme", "machines = 5")
    answers = at_once(30, lambda: create(acme))
    assert Counter(each.status_code for each in answers) == {201: 5, 429: 25}
    assert all("limits.machines = 5" in each.text for each in answers if each.is_error)
    assert len(acme.names()) == len(served.sandbox.vmms()) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", ["total_vcpus = 3", "total_memory_mib = 1023", "total_disk_gib = 3"]
)
def test_totals_hold_for_creates_forks_and_snapshots_at_once(served, acme, limit):
    set_policy(served.sandbox, "acme", limit)
    machine = acme.create()
    acme.ok("POST", f"{machine}/snapshots", name="start")
    ways = iter(
        [
            lambda: create(acme),
            lambda: acme.post(f"{machine}/forks"),
            lambda: acme.post("/v1/machines", json={"from_snapshot": "start"}),
        ]
        * 4
    )
    answers = at_once(12, lambda: next(ways)())
    assert Counter(each.status_code for each in answers) == {201: 2, 429: 10}
    assert all(limit in each.text for each in answers if each.is_error)
    acme.ok("DELETE", machine)
    assert create(acme).status_code == 201


@pytest.mark.slow
def test_machines_hibernate_when_the_hours_are_used_and_lose_nothing(served, acme, globex):
    machine, other = acme.create(), globex.create()
    job = acme.ok("POST", f"{machine}/exec", command="echo kept; sleep 600", wait_s=1)["job"]
    used_hours = acme.ok("GET", "/v1/usage")["machine_hours"]
    set_policy(served.sandbox, "acme", f"machine_hours_per_month = {used_hours + 2 / 3600:.6f}")
    eventually(lambda: acme.ok("GET", machine)["state"] == "hibernated")
    stopped_at = acme.ok("GET", "/v1/usage")["machine_hours"]
    for answer in (
        create(acme),
        acme.post(f"{machine}/forks"),
        acme.post(f"{machine}/exec", json={"command": "true"}),
        acme.get(f"{machine}/file?path=/etc/hostname"),
    ):
        assert refusal(answer) == (429, "limit_reached")
        assert "machine_hours_per_month" in answer.text
    assert globex.run(other, "sleep 2; echo on") == "on\n"
    assert acme.ok("GET", "/v1/usage")["machine_hours"] == stopped_at
    set_policy(served.sandbox, "acme")
    woken = acme.ok("GET", f"{machine}/jobs/{job}?wait_s=0")
    assert (woken["status"], woken["stdout"]) == ("running", "kept\n")


@pytest.mark.slow
def test_a_full_host_refuses_creates_forks_and_waking_and_usage_outlives_its_daemon(home):
    home.configure(more="max_awake_memory_mib = 512")
    with serve(home) as served:
        client = served.tenant("acme")
        assert Counter(a.status_code for a in at_once(6, lambda: create(client))) == {
            201: 2,
            429: 4,
        }
        first, second = (f"/v1/machines/{name}" for name in client.names())
        for answer in (client.post(f"{first}/forks"), create(served.tenant("globex"))):
            assert refusal(answer) == (429, "limit_reached")
            assert "This host is full" in answer.text
        client.ok("POST", f"{first}/suspend", hibernate=True)
        client.create()
        assert "This host is full" in client.post(f"{first}/exec", json={"command": "true"}).text
        client.ok("DELETE", second)
        assert client.run(first, "echo awake") == "awake\n"

        eventually(lambda: client.ok("GET", "/v1/usage")["machine_hours"])  # It is sampled.
        before = client.ok("GET", "/v1/usage")
        home.configure(more="min_free_memory_mib = 1000000000")
        home.cli("daemon", "stop")
        assert "min_free_memory_mib" in create(client).text
        (after,) = json.loads(home.cli("usage", "--json").stdout)["tenants"]
    assert (after["tenant"], after["machines_created"], after["commands"]) == ("acme", 3, 1)
    assert after["machine_hours"] >= before["machine_hours"] > 0
    assert after["memory_gib_hours"] == pytest.approx(after["machine_hours"] / 4, abs=1e-5)


def test_metrics_show_a_tenant_itself_and_the_operator_all(served, acme, globex):
    def scrape(client):
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    acme.run(acme.create(), "true")
    scraper = served.rest(new_token(served.sandbox, "local", tools=["metrics"]))
    everything, own = scrape(scraper), scrape(globex)
    assert everything["firecell_machines", "acme"] == scrape(acme)["firecell_machines", "acme"] == 1
    assert everything["firecell_host_awake_memory_bytes",] == 256 * 2**20
    assert everything["firecell_calls_total", "acme", "exec", "ok"] >= 1
    assert everything["firecell_http_requests_total", "/v1/machines", "201"] >= 1
    assert {labels for _, labels in own} == {"globex"}
    assert served.rest().get("/metrics").status_code == 401
    assert refusal(scraper.get("/v1/machines")) == (403, "policy_denied")
    limited = served.rest(new_token(served.sandbox, "local", tools=["exec"]))
    assert refusal(limited.get("/metrics")) == (403, "policy_denied")
    assert served.rest().ok("GET", "/healthz") == {"status": "ok"}
    assert acme.ok("GET", "/v1/usage?month=2001-01")["commands"] == 0
