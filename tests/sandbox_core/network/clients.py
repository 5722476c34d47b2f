"""Real clients, which reach the rig's gateway as a guest would and can reach nothing else."""

import subprocess
from contextlib import closing

import botocore.session
import grpc
from botocore.config import Config

from tests.sandbox_core.network.rig import API

_TIMEOUT_S = 60


class Clients:
    """They take the rig for an HTTPS proxy, which hands each tunnel to the gateway."""

    def __init__(self, rig, directory):
        def tunnel(server, connection):
            host, _, port = connection.head().line.split()[1].partition(":")
            if address := rig.lookup(host):
                rig.hand_over(
                    connection.send(b"HTTP/1.1 200 OK\r\n\r\n").socket, address, int(port)
                )

        self.directory = directory
        self._proxy = f"http://127.0.0.1:{rig.server(tunnel).port}"
        self._authority = directory / "proxy.crt"
        self._authority.write_text(*rig.call(rig.proxy.guest_setup, rig.owner.tenant).values())

    def run(self, *command):
        environment = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": self.directory,
            **dict.fromkeys(("https_proxy", "http_proxy"), self._proxy),
            **dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), self._authority),
        }
        return subprocess.run(
            command, env=environment, cwd=self.directory, capture_output=True, timeout=_TIMEOUT_S
        )

    def curl(self, *arguments):
        done = self.run("curl", "--silent", "--show-error", "--fail", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def grpc(self, target, *, tls=True):
        options = [("grpc.http_proxy", self._proxy), ("grpc.use_local_subchannel_pool", 1)]
        if not tls:
            return grpc.insecure_channel(target, options)
        trust = grpc.ssl_channel_credentials(self._authority.read_bytes())
        return grpc.secure_channel(target, trust, options)

    def s3(self, key_id):
        """It tries nothing twice."""
        config = Config(
            proxies={"https": self._proxy},
            retries={"total_max_attempts": 1},
            request_checksum_calculation="when_required",
            s3={"addressing_style": "path"},
        )
        client = botocore.session.Session().create_client(
            "s3",
            region_name="eu-west-1",
            endpoint_url=f"https://{API}",
            verify=str(self._authority),
            aws_access_key_id=key_id,
            aws_secret_access_key="not-a-secret",
            config=config,
        )
        return closing(client)
