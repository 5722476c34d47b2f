"""Copies between the workspace and a machine. They run in the caller's process, on `api.trees`.

Neither the guest nor the caller is trusted: a prompt injection speaks with the model's voice. So
no argument lifts a rule in `secrets` or `protection`, and all access to the host's files goes
through `host_tree`, which follows no link. `guest_tree` is the machine's side.

`copy_in` and `copy_out` each scan the source, decide on every file, and only then write. What may
be replaced is decided by the three-way comparison in `compare`, and `summary` has the result.

On HTTP there is no workspace. `tar` moves a tree as a stream instead, through the same code for
the machine's side and under the rules that go by names alone. `streaming` moves single files.
"""

from sandbox_core.workspace.workspace import Workspace

__all__ = ["Workspace"]
