from policies.network.route import DeniedError
from sandbox_core.api.jobs import NO_TRAFFIC
from sandbox_core.network.traffic import (
    MAX_LISTED_DENIALS,
    MAX_LISTED_HOSTS,
    TrafficMonitor,
    TrafficStats,
)
from tests.sandbox_core.network.rig import API, NO_NAME, OTHER, rule
from tests.sandbox_core.network.sockets import echo

DENIED = DeniedError("a rule", "A remedy.")


def told(hosts):
    monitor, stats = TrafficMonitor(), TrafficStats()
    with monitor.collecting(stats):
        for host in hosts:
            monitor.reached(host)
            monitor.denied(host, DENIED)
            monitor.failed(host, "why")
    return stats.traffic()


def test_hosts_are_reported_with_the_rule_and_the_call_that_would_allow_them(rig):
    rig.serve(API)
    rig.serve(API, 22, echo)
    rig.allow(API, f"{API}:22", offer=["*"])
    assert [rig.fetch(API), rig.fetch(API), rig.fetch(OTHER)] == [200, 200, NO_NAME]
    assert rig.dial(API, 22).echoes()
    assert rig.dial(API, 23).is_cut()
    traffic = rig.traffic
    assert traffic.hosts_reached == [API, f"{API}:22"]
    assert traffic.hosts_denied == [OTHER, f"{API}:23"]
    assert traffic.denials[0].rule == "not in this machine's egress"
    assert traffic.denials[0].remedy == (
        f'Call set_egress(machine="box", allow=["{API}", "{API}:22", "{OTHER}"]).'
    )


def test_lookups_that_programs_make_unbidden_are_refused_without_a_report(rig):
    rig.allow(API)
    for name in (f"_http._tcp.{API}", "1.0.0.10.in-addr.arpa"):
        assert rig.lookup(name) is None
    assert rig.traffic == NO_TRAFFIC
    assert rig.lookup(f"a._tcp.{API}") is None
    assert rig.traffic.hosts_denied == [f"a._tcp.{API}"]


def test_refusal_quotes_nothing_of_the_request(rig):
    rig.allow(API, more=rule('paths = ["/a"]'))
    answers = [
        rig.open(API).ask("QUOTED /quoted?quoted"),
        rig.open(API).ask("GET /a", host="quoted.test"),
        rig.open(API).ask("GET /a", host="quoted!"),
        rig.open(API).ask("GET /a", "quoted quoted"),
    ]
    assert len(rig.traffic.denials) == len(answers)
    assert "quoted" not in f"{answers} {rig.traffic}".lower()


def test_job_hears_of_a_connection_that_an_earlier_one_opened(rig):
    rig.serve(API)
    rig.allow(API)
    connection, later = rig.open(API), TrafficStats()
    assert connection.ask().status == 200
    with rig.gateway.monitor.collecting(later):
        assert connection.ask().status == 200
    assert later.traffic().hosts_reached == [API]


def test_each_job_is_told_only_while_it_runs():
    monitor, long, short = TrafficMonitor(), TrafficStats(), TrafficStats()
    monitor.reached("before.test")
    with monitor.collecting(long):
        with monitor.collecting(short):
            monitor.reached("during.test")
        monitor.reached("after.test")
    assert short.traffic().hosts_reached == ["during.test"]
    assert long.traffic().hosts_reached == ["during.test", "after.test"]


def test_lists_are_bounded_and_count_what_they_leave_out():
    hosts = [f"{number}.test" for number in range(50)]
    traffic = told(hosts * 2)
    assert traffic.hosts_reached == traffic.hosts_denied == hosts[:MAX_LISTED_HOSTS]
    assert traffic.more_hosts_denied == traffic.more_hosts_failed == 50 - MAX_LISTED_HOSTS
    assert [each.host for each in traffic.denials] == hosts[:MAX_LISTED_DENIALS]


def test_many_long_names_fill_neither_a_result_nor_memory():
    traffic = told(f"{number:0250}" for number in range(3000))
    assert traffic.hosts_denied
    assert len(traffic.model_dump_json()) < 4500
    assert len(traffic.hosts_denied) + traffic.more_hosts_denied == 1000
