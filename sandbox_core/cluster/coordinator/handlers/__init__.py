"""What the coordinator does for each request. Importing a subject registers its handlers."""

from sandbox_core.cluster.coordinator.handlers import (  # noqa: F401
    creating,
    forwarding,
    nodes,
    reports,
    saving,
)
