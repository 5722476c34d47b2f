"""Starting a daemon together with its part in a cluster, which is idle until the daemon joins."""

from sandbox_core.cluster.node.arrivals import Arrivals
from sandbox_core.cluster.node.departures import Departures
from sandbox_core.cluster.node.handlers import handlers
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.reports import Reports
from sandbox_core.cluster.node.terms import GivenTerms
from sandbox_core.daemon.startup import Daemon


async def start_as_node(daemon: Daemon) -> Node:
    home, store, background = daemon.home, daemon.store, daemon.background
    registry, states, network = daemon.registry, daemon.saved_states, daemon.network
    terms = GivenTerms(home, daemon.policies, network.proxy)
    departures = Departures(home, store, registry, daemon.readiness, background)
    arrivals = Arrivals(
        home, store, registry, states, network, daemon.readiness, daemon.capacity.disk, background
    )
    reports = Reports(home, daemon.reports, network, departures, arrivals)
    node = Node(
        home,
        daemon.config.cluster_port,
        daemon.dispatcher,
        daemon.reports,
        network,
        terms,
        departures,
        reports,
        background,
    )
    daemon.dispatcher.guards.append(node.serving)
    daemon.dispatcher.handlers |= handlers.bind(
        node, departures, arrivals, registry, states, network, daemon.provisioner, daemon.auditor
    )
    daemon.holdings[-1:-1] = [arrivals, terms]  # Before the proxy, which must find the home's CA.

    await node.load()  # First, so that no machine is ever under the wrong policy.
    await daemon.adopt()
    await departures.load()
    await arrivals.load()
    await daemon.start()
    await node.start()
    return node
