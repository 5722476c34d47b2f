"""Starting a daemon together with its part in a cluster, which is idle until the daemon joins."""

from sandbox_core.cluster import messages
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.receiver import TransferReceiver
from sandbox_core.cluster.node.reports import SyncReports
from sandbox_core.cluster.node.sender import TransferSender
from sandbox_core.cluster.node.server import NodeServer
from sandbox_core.cluster.node.tenant_configs import ReceivedConfigs
from sandbox_core.cluster.node.transfer import Offer
from sandbox_core.daemon.startup import Daemon


async def start_as_node(daemon: Daemon) -> NodeServer:
    home, store, background = daemon.home, daemon.store, daemon.background
    registry, states, network = daemon.registry, daemon.saved_states, daemon.network
    readiness, provisioner, disk = daemon.readiness, daemon.provisioner, daemon.capacity.disk
    configs, offers = ReceivedConfigs(home, daemon.policies, network.proxy), dict[str, Offer]()
    server = NodeServer(home, network, daemon.dispatcher, offers, background)
    node = Node(home, daemon.config.cluster_port, server, network, registry, states)
    receiver = TransferReceiver(
        node, home, store, registry, states, network, readiness, provisioner, disk, background
    )
    sender = TransferSender(
        offers, node, receiver, home, store, registry, states, readiness, background
    )
    reports = SyncReports(node, configs, home, daemon.reports, network, sender, receiver)
    daemon.dispatcher.guards.append(node.serving)  # Which checks who may send these.
    daemon.dispatcher.handlers |= {
        messages.JoinCluster: node.join,
        messages.Sync: reports.sync,
        messages.ReadAudit: reports.read_audit,
        messages.WakePort: server.wake_port,
        messages.OfferTransfer: sender.offer,
        messages.OfferForks: sender.offer_forks,
        messages.FetchTransfer: receiver.fetch,
        messages.StartForks: receiver.start_forks,
        messages.HandOver: sender.hand_over,
        messages.CommitTransfer: receiver.commit,
        messages.EndTransfer: sender.end,
    }
    daemon.holdings[-1:-1] = [receiver, configs]  # Before the proxy, which must find the home's CA.

    await configs.load()  # First, so that no machine is ever under the wrong policy.
    await node.load()
    await daemon.adopt()
    await sender.load()
    await receiver.load()
    await daemon.start()
    await node.start()
    return server
