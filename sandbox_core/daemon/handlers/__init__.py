"""What the daemon does for each request, by subject. Importing a subject registers its handlers."""

from sandbox_core.daemon.handlers import (  # noqa: F401
    code,
    diffs,
    files,
    jobs,
    machines,
    networks,
    outputs,
    paths,
    reports,
    saving,
    streams,
    tenants,
    trees,
)
