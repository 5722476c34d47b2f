"""`firecell machine ssh-config`, and the ProxyCommand that it names.

Nothing listens in a machine. Each connection starts an sshd of its own there, as the user who logs
in, and speaks to it through an attached job. So the daemon's socket is what authenticates, and the
keys only satisfy the protocol.
"""

import shlex
import sys
from pathlib import Path

import typer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mcp_server.cli.machine.group import User, commands
from mcp_server.cli.machine.running import run_command
from mcp_server.cli.operator import operator_for
from mcp_server.cli.shared import Tenant
from policies.names import LOCAL_TENANT
from sandbox_core.errors import invalid_argument
from sandbox_core.home import Home, cache_directory
from sandbox_core.system.files import create_once

# The session keeps the variables that any other command has.
_SERVER = r"""
[ -x /usr/sbin/sshd ] || { echo "This image has no sshd. Install openssh-server." >&2; exit 127; }
set -e
d=$(mktemp -d -p /dev/shm); trap 'rm -rf "$d"' EXIT
ssh-keygen -q -t ed25519 -N '' -f "$d/host"
echo "$FIRECELL_SSH_KEY" > "$d/allowed"
unset FIRECELL_SSH_KEY TERM PAGER DEBIAN_FRONTEND OLDPWD
variables=
for name in $(compgen -e); do
  case $name=${!name} in
    PWD=* | SHLVL=* | *[\"\\$'\n']*) ;;
    *) variables+=" \"$name=${!name}\"" ;;
  esac
done
[ "$USER" != root ] || mkdir -p /run/sshd
/usr/sbin/sshd -i -e -f /dev/null -h "$d/host" -o "AuthorizedKeysFile $d/allowed" \
  -o "SetEnv$variables" -o "Subsystem sftp internal-sftp" -o "LogLevel FATAL" \
  -o "StrictModes no" -o "UsePAM no" -o "AuthenticationMethods publickey"
"""


def _suffix(tenant: str) -> str:
    return ".firecell" if tenant == LOCAL_TENANT else f".{tenant}.firecell-tenant"


@commands.command("ssh-config")
def ssh_config(tenant: Tenant = LOCAL_TENANT) -> None:
    """Print lines for the top of ~/.ssh/config, for `ssh MACHINE.firecell` and scp."""
    operator = operator_for(tenant)
    _public_key(operator.home)
    proxy = [
        *("env", f"FIRECELL_HOME={operator.home.path}", f"FIRECELL_CACHE={cache_directory()}"),
        *(sys.executable, "-P", "-m", "mcp_server", "machine", "ssh-proxy"),
        f"--tenant={operator.tenant}",
    ]
    lines = (
        f"Host *{_suffix(operator.tenant)}",
        "User agent",
        f"ProxyCommand {_without_tokens(shlex.join(proxy))} '--user=%r' -- '%n'",
        f"IdentityFile {_quoted(operator.home.ssh_key)}",
        "IdentitiesOnly yes",
        "# Each connection has a new host key, and nobody can come between.",
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "UpdateHostKeys no",
        "LogLevel ERROR",
        "# A machine is not to be trusted with these.",
        "IdentityAgent none",
        "ForwardAgent no",
        "ForwardX11 no",
        "PreferredAuthentications publickey",
    )
    print("# This must come before any `Host *`, since ssh keeps the first value that it finds.")
    print(*lines, sep="\n  ")


def _without_tokens(text: str) -> str:
    if "\n" in text or "${" in text:
        raise invalid_argument("ssh cannot be given these paths. Use a plainer FIRECELL_HOME.")
    return text.replace("%", "%%")


def _quoted(path: Path) -> str:
    return '"' + _without_tokens(str(path)).replace("\\", "\\\\").replace('"', '\\"') + '"'


@commands.command("ssh-proxy", hidden=True)
def ssh_proxy(host: str, user: User = "agent", tenant: Tenant = LOCAL_TENANT) -> None:
    operator = operator_for(tenant)
    machine = host.removesuffix(_suffix(operator.tenant))
    env = {"FIRECELL_SSH_KEY": _public_key(operator.home)}
    command = f"# ssh{_SERVER}"
    arguments = {"machine": machine, "command": command, "user": user, "env": env}
    raise typer.Exit(run_command(operator, arguments, is_proxy=True))


def _public_key(home: Home) -> str:
    """Of a key that is for machines alone, and is made when it is first needed."""
    if not home.ssh_key.exists():
        home.create()
        private = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        create_once(home.ssh_key, private)
    key = serialization.load_ssh_private_key(home.ssh_key.read_bytes(), None).public_key()
    return key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()
