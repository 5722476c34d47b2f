"""What a repeat keeps of the entry that is already there. No I/O."""

from collections.abc import Collection
from typing import Any

from mcp_server.cli.editing.documents import Document
from mcp_server.cli.install.targets import SSH_OPTIONS

# In any client, the keys that belong to one server and one way of reaching it.
_HEADER_KEYS = ("headers", "http_headers", "env_http_headers")
_CREDENTIAL_KEYS = ("bearer_token_env_var", "headersHelper", "http_headers_helper", "auth", "oauth")
_CONNECTION_KEYS = {
    *("type", "command", "args", "env", "env_vars", "envFile", "cwd"),
    *("url", "httpUrl", *_HEADER_KEYS, *_CREDENTIAL_KEYS),
}
_ALSO_DECIDED_BY = {
    "FIRECELL_HOME": ("HOME", "XDG_STATE_HOME"),
    "FIRECELL_CACHE": ("HOME", "XDG_CACHE_HOME"),
}


def updated(old: Any, new: Document, defaults: Collection[str]) -> Document:
    """`new`, with whatever its owner has added to `old` and still applies.

    The variables named in `defaults` give way to whatever `old` has that decides them.
    Raises ValueError rather than lose how its owner has chosen to start firecell.
    """
    if not isinstance(old, dict):
        return new
    if "command" in old and not _starts_as_ours(old):
        raise ValueError("its entry for firecell starts it in a way of your own")
    if "required" in old and "required" in new:
        new = new | {"required": old["required"]}
    if _server(old) != _server(new):
        # Above all, one server's credentials must not be sent to another.
        return {key: value for key, value in old.items() if key not in _CONNECTION_KEYS} | new
    entry = old | new
    for key in ("env", "headers"):
        if key in new:
            entry[key] = _table(old, key) | new[key]
    own = _table(old, "env")
    for name in defaults:
        if name in own:
            entry["env"][name] = own[name]
        elif "envFile" in old or own.keys() & _ALSO_DECIDED_BY.get(name, ()):
            del entry["env"][name]
    if "args" in new:
        # To drop a --tenant would be to change the agent's policy without a word.
        flags = _flags_of_mcp(_args(old))
        is_moved = "--workspace" in _flags_of_mcp(new["args"])
        entry["args"] = new["args"] + (_without_workspace(flags) if is_moved else flags)
    elif _has_credentials(old):
        for key in ("headers", "bearer_token_env_var"):
            entry.pop(key, None)
            if key in old:
                entry[key] = old[key]
    return entry


def _starts_as_ours(entry: Document) -> bool:
    args = _args(entry)
    if _server(entry)[0] == "ssh":
        start = [*SSH_OPTIONS, "--"]
        return args[: len(start)] == start and args[len(start) + 2 :][:1] == ["mcp"]
    return args[:1] in (["mcp"], []) or args[:4] == ["-P", "-m", "mcp_server", "mcp"]


def _server(entry: Document) -> tuple[str, Any]:
    if "url" in entry or "httpUrl" in entry:
        return "http", entry.get("httpUrl") or entry.get("url")
    if str(entry.get("command")).lower().removesuffix(".exe").endswith("ssh"):
        args = _args(entry)
        return "ssh", args[args.index("--") + 1 :][:1] if "--" in args else None
    return "local", None


def _flags_of_mcp(args: list[Any]) -> list[Any]:
    # For ssh, past the destination, which could itself be named mcp.
    if "--" in args:
        args = args[args.index("--") + 2 :]
    return args[args.index("mcp") + 1 :] if "mcp" in args else []


def _without_workspace(flags: list[Any]) -> list[Any]:
    return [
        flag
        for before, flag in zip([None, *flags], flags, strict=False)
        if "--workspace" not in (before, str(flag).partition("=")[0])
    ]


def _has_credentials(entry: Document) -> bool:
    names = {name.lower() for key in _HEADER_KEYS for name in _table(entry, key)}
    return "authorization" in names or any(key in entry for key in _CREDENTIAL_KEYS)


def _args(entry: Document) -> list[Any]:
    return args if isinstance(args := entry.get("args"), list) else []


def _table(entry: Document, key: str) -> Document:
    return table if isinstance(table := entry.get(key), dict) else {}
