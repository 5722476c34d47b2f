"""`firecell policy allow`."""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from mcp_server.cli.editing import documents, toml
from mcp_server.cli.operator import put_on_record
from mcp_server.cli.policy.files import cannot_write, read_current, write_policy
from mcp_server.cli.policy.verdicts import with_entries
from mcp_server.cli.terminal import confirm, has_terminal
from policies.names import LOCAL_TENANT
from policies.network import advice
from policies.network.allowlist import Allowlist, check_preset, parse_entry
from policies.network.hosts import BadHostError
from policies.policy import Version
from policies.toml_file import BadFileError
from sandbox_core.errors import invalid_argument, not_ready, policy_denied
from sandbox_core.home import Home
from sandbox_core.system.files import opened
from sandbox_core.system.toml_files import MAX_FILE_BYTES
from sandbox_core.tenants.policy_file import parse_policy


def allow_entries(home: Home, tenant: str, texts: Sequence[str]) -> None:
    current = read_current(home, tenant)
    entries = _parse_entries(texts, current.policy.preset_names)
    ceiling = Allowlist(current.policy.egress.allow)
    added = [entry for entry in entries if not ceiling.covers(entry)]
    if covered := [entry for entry in entries if entry not in added]:
        print(f"The ceiling already covers {', '.join(covered)}.", flush=True)
    if not added:
        return
    # There is no flag to skip the question, or an agent with a shell would pass it.
    if not has_terminal():
        raise policy_denied(
            "Only a person may raise the ceiling, so nothing was changed. Have the operator run "
            "this command in a terminal."
        )
    _edited(current, tenant, added)  # Nobody is asked about a file that cannot be edited.
    print(*consequences(current, tenant, added), sep="\n", file=sys.stderr)
    if not confirm(f"Add to egress.allow in {current.file.path}?"):
        raise policy_denied("Nothing was changed. To go ahead, answer y.")
    add_entries(home, tenant, current, added)
    print(f"Added {', '.join(added)} to egress.allow. Machines can now ask for it.")


def add_entries(home: Home, tenant: str, current: Version, added: Sequence[str]) -> None:
    """Only after a person has seen the `consequences`, and said yes."""
    content = _edited(current, tenant, added)
    try:
        _save(home, tenant, current, content)
    except OSError as error:
        raise cannot_write(current.file.path, error) from error
    sha256 = hashlib.sha256(content).hexdigest()
    put_on_record(home, "policy_set", tenant, allowed=added, sha256=sha256)


def _parse_entries(texts: Sequence[str], presets: Sequence[str]) -> list[str]:
    entries = []
    for number, text in enumerate(texts, 1):
        try:
            entries.append(parse_entry(text))
            check_preset(entries[-1], presets)
        except BadHostError as error:
            # Named by its place, since it may hold a password.
            raise invalid_argument(f"Entry {number} {error}.") from None
    return list(dict.fromkeys(entries))


def _edited(current: Version, tenant: str, added: Sequence[str]) -> bytes:
    """The new file, which is read back to see that it differs by `added` and by nothing else."""
    table = current.file.table
    egress = table.get("egress", {})
    # Lists replace, so a new one must repeat what was inherited.
    allow = [*egress.get("allow", current.policy.egress.allow), *added]
    with suppress(ValueError, BadFileError):
        wanted = table | {"egress": egress | {"allow": allow}}
        text = documents.rewritten(toml, current.file.text, wanted)
        content = text.encode(json.detect_encoding(current.content or b""))
        edited = parse_policy(current.file.path, content, local=tenant == LOCAL_TENANT)
        if len(content) <= MAX_FILE_BYTES and edited.policy == with_entries(current.policy, added):
            return content
    raise not_ready(
        f"{current.file.path} is too large, or laid out in a way that this command cannot edit "
        "safely. Add to egress.allow with an editor."
    )


def consequences(current: Version, tenant: str, added: Sequence[str]) -> list[str]:
    known = set(advice.warnings(current.policy))
    warnings = advice.warnings(with_entries(current.policy, added))
    return [
        f"Any machine of the tenant {tenant} could then be given egress to:",
        *(f"  {entry}" for entry in added),
        *(f"warning: {each}" for each in warnings if each not in known),
    ]


def _save(home: Home, tenant: str, current: Version, content: bytes) -> None:
    if current.content is None:
        home.create()
        current.file.path.parent.mkdir(mode=0o700, exist_ok=True)
    path = current.file.path.resolve()
    with opened(path.parent, os.O_RDONLY | os.O_DIRECTORY) as directory:
        # Of two of these commands at once, the second must see what the first wrote.
        fcntl.flock(directory, fcntl.LOCK_EX)
        if read_current(home, tenant).content != current.content:
            raise not_ready(
                f"{current.file.path} changed while the question was open, and was left as it is. "
                "Run this command again."
            )
        write_policy(path, content)
        read_current(home, tenant)  # Which keeps it as the last good version.
