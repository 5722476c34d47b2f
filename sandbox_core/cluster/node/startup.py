"""Starting a daemon together with its part in a cluster, which is idle until the daemon joins."""

from sandbox_core.cluster.node.handlers import handlers
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.receiver import TransferReceiver
from sandbox_core.cluster.node.reports import SyncReports
from sandbox_core.cluster.node.sender import TransferSender
from sandbox_core.cluster.node.server import NodeServer
from sandbox_core.cluster.node.tenant_configs import ReceivedConfigs
from sandbox_core.daemon.startup import Daemon


async def start_as_node(daemon: Daemon) -> NodeServer:
    home, store, background = daemon.home, daemon.store, daemon.background
    registry, states, network = daemon.registry, daemon.saved_states, daemon.network
    readiness, meter, status = daemon.readiness, daemon.meter, daemon.reports.status
    configs = ReceivedConfigs(home, daemon.policies, network.proxy)
    sender = TransferSender(home, store, registry, readiness, background)
    receiver = TransferReceiver(
        home, store, registry, states, network, readiness, daemon.capacity.disk, background
    )
    reports = SyncReports(
        home, registry, states, network, readiness, meter, status, sender, receiver
    )
    server = NodeServer(home, network, daemon.dispatcher, sender, background)
    node = Node(home, daemon.config.cluster_port, server, network, registry, states)
    daemon.dispatcher.guards.append(node.serving)
    daemon.dispatcher.handlers |= handlers.bind(
        *(node, sender, receiver, configs, reports, registry, states, network, meter),
        *(daemon.provisioner, daemon.auditor),
    )
    daemon.holdings[-1:-1] = [receiver, configs]  # Before the proxy, which must find the home's CA.

    await configs.load()  # First, so that no machine is ever under the wrong policy.
    await node.load()
    await daemon.adopt()
    await sender.load()
    await receiver.load()
    await daemon.start()
    await node.start()
    return server
