"""Copies between the workspace and a machine. They run in the front, on top of `api.trees`.

Neither the guest nor the caller is trusted: a prompt injection speaks with the model's voice. So
no argument lifts a rule in `secrets` or `protection`, and all access to the host's files goes
through `host_tree`, which follows no link.

`inward` copies in: `gathering` lists the host's tree as git sees it, `outgoing` reads each file,
and `destination` knows what the machine has. `outward` copies out: `scan` lists the guest's tree,
and `delivery` writes. In both directions, `history` decides what may be replaced.

On HTTP there is no workspace. `tar_in` and `tar_out` move a tree as a stream instead, under the
rules that go by names alone, and `streaming` moves single files.
"""

from sandbox_core.workspace.workspace_host import WorkspaceHost

__all__ = ["WorkspaceHost"]
