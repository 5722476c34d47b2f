"""Starting Ray's hosts side by side on loopback. Do so only in a namespace with no uplink."""

import secrets
import sys
from pathlib import Path

HEAD = "127.0.0.1:6379"
NODE_IP_ADDRESSES = ("127.0.0.2", "127.0.0.3", "127.0.0.4")


def ray_environment(directory: Path) -> dict[str, str]:
    """Blocks. `directory` must have a short path, since Ray's sockets go there."""
    # Without this file the head asks the clouds' metadata services where it runs, and it does so
    # even with usage reporting off.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(directory),
        "RAY_TMPDIR": str(directory),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        # It would still report that reporting is off. Nothing listens here.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
    }


def ray_start(ip_address: str | None, *flags: str) -> list[str]:
    """The command for a node, or for the head. It runs until it is ended."""
    host, _, port = HEAD.partition(":")
    role = ["--head", "--include-dashboard=false", f"--port={port}"]
    return [
        *(sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"),
        *(role if ip_address is None else [f"--address={HEAD}"]),
        f"--node-ip-address={ip_address or host}",
        *("--disable-usage-stats", "--include-log-monitor=false", "--num-gpus=0"),
        *("--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"),
        *flags,
    ]
