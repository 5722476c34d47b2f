#!/usr/bin/env python3
"""Make and use machines of your own, from inside a run that delegates. No token is needed."""

# This is `firecell` in such a guest. It has only the standard library, and decides nothing.

import argparse
import base64
import fnmatch
import http.client
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

_HOST = "firecell.internal"
# Longer than any call waits.
_TIMEOUT_S = 900
_MAX_TRIES = 30
_INPUT_BYTES = 256 * 1024
_READER = "command-line"
_NO_EXIT_CODE = 125
_INTERRUPTED = 130

Json = dict[str, Any]
Options = argparse.Namespace


class RefusedError(Exception):
    """Its text begins with the code of the error."""


def send(method: str, path: str, body: bytes | IO[bytes] | None = None) -> http.client.HTTPResponse:
    """Waits while the server asks it to, as it does when a command's output comes quickly."""
    accepted = "application/json, text/event-stream"
    headers = {"Content-Type": "application/json", "Accept": accepted, "Connection": "close"}
    for _ in range(_MAX_TRIES):
        connection = http.client.HTTPConnection(_HOST, timeout=_TIMEOUT_S, blocksize=_INPUT_BYTES)
        if not isinstance(body, bytes | None):
            body.seek(0)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        if (wait_s := response.getheader("Retry-After")) is None:
            break
        time.sleep(int(wait_s))
    if response.status >= http.client.BAD_REQUEST:
        raise RefusedError("{code}: {message}".format_map(json.load(response)["error"]))
    return response


def rest(method: str, path: str, /, **arguments: object) -> Json:
    """`path` is below /v1/machines."""
    given, body = {name: each for name, each in arguments.items() if each is not None}, None
    if method in ("GET", "DELETE"):
        path += f"?{urlencode(given)}"
    else:
        body = json.dumps(given).encode()
    return told(json.load(send(method, f"/v1/machines{path}", body)))


def mcp(method: str, **params: object) -> Json:
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    events = send("POST", "/mcp", json.dumps(message).encode())
    *_, answer = (json.loads(line[5:]) for line in events if line.startswith(b"data:"))
    if "error" in answer:
        raise RefusedError(f"invalid_argument: {answer['error']['message']}")
    return dict(answer["result"])


def told(result: Json) -> Json:
    for note in result.get("notes", ()):
        print(note, file=sys.stderr)
    return result


def path_of(machine: str) -> str:
    return f"/{quote(machine, safe='')}"


def variables(options: Options) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in options.env)}


def new(options: Options) -> None:
    names = ("name", "egress", "image", "vcpus", "memory_mib", "disk_gib", "lifetime_s")
    arguments = {name: getattr(options, name) for name in names}
    print(rest("POST", "", **arguments, env=variables(options))["machine"])


def list_machines(options: Options) -> None:
    listed = rest("GET", "")
    if options.json:
        print(json.dumps(listed))
    for each in [] if options.json else listed["machines"]:
        print(each["machine"], each["state"], ",".join(each["egress"]), sep="\t")


def fork(options: Options) -> None:
    path = f"{path_of(options.machine)}/forks"
    print(*rest("POST", path, name=options.name, count=options.count)["machines"], sep="\n")


def remove(options: Options) -> None:
    rest("DELETE", path_of(options.machine), replace_with=options.replace_with)


def run(options: Options) -> int:
    jobs, is_piped = f"{path_of(options.machine)}/jobs", not sys.stdin.isatty()
    arguments = {name: getattr(options, name) for name in ("user", "credentials", "timeout_s")}
    arguments |= {"command": " ".join(options.command), "env": variables(options)}
    output = rest("POST", jobs, **arguments, open_stdin=is_piped, reader=_READER, unread="hang_up")
    job = f"{jobs}/{output['job']}"
    if is_piped:
        threading.Thread(target=pass_input, args=(job,), daemon=True).start()
    try:
        while True:
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                stream.buffer.write(base64.b64decode(output[name]))
                stream.flush()
            if end := output["end"]:
                break
            offsets = {each: output[f"next_{each}"] for each in ("stdout_offset", "stderr_offset")}
            output = rest("GET", f"{job}/output", reader=_READER, **offsets)
    except (KeyboardInterrupt, BrokenPipeError):
        rest("POST", f"{job}/signal", signal="KILL")
        return _INTERRUPTED
    for denial in end["effects"]["denials"]:
        print("{host} was refused: {rule}. {remedy}".format_map(denial), file=sys.stderr)
    if end["status"] != "exited":
        print(f"The command's status is {end['status']}.", file=sys.stderr)
    return _NO_EXIT_CODE if end["exit_code"] is None else int(end["exit_code"])


def pass_input(job: str) -> None:
    offset, written = 0, {"open": True}
    while written["open"]:
        data = os.read(0, _INPUT_BYTES)
        query = urlencode({"writer": _READER, "offset": offset, "close": not data})
        written["ready"] = False
        while written["open"] and not written["ready"]:
            try:
                written = json.load(send("POST", f"/v1/machines{job}/input?{query}", data))
            except (RefusedError, OSError) as error:
                print(f"The command gets no more input. {error}", file=sys.stderr)
                return
        if not data:
            return
        offset += len(data)


def copy(options: Options) -> int:
    source, destination = remote(options.source), remote(options.destination)
    if destination and not source:
        result = copy_in(options, *destination)
    elif source and not destination:
        result = copy_out(options, *source)
    else:
        raise RefusedError("invalid_argument: Give one side as MACHINE:PATH, and one as a path.")
    for kind in ("skipped", "conflicts", "deleted"):
        for path in result[kind]:
            print(f"{kind}: {path}", file=sys.stderr)
    return 1 if result["conflicts"] else 0


def remote(place: str) -> tuple[str, str] | None:
    machine, colon, path = place.partition(":")
    return (path_of(machine), path or ".") if colon and "/" not in machine else None


def target_of(source: str, destination: str, *, into: bool) -> str:
    """As with cp, a directory gets the source inside it, and `DIR/.` is what is in DIR."""
    return os.path.join(destination, os.path.basename(source.rstrip("/"))) if into else destination


def is_directory(machine: str, path: str) -> bool:
    with suppress(RefusedError):  # The copy itself says what is wrong.
        return bool(rest("GET", f"{machine}/path", path=path)["entry"]["kind"] == "directory")
    return False


def offer(machine: str, direction: str, **arguments: object) -> tuple[Json, str]:
    """Without its notes, which say how to use curl."""
    path = f"/v1/machines{machine}/copy-{direction}"
    offered = json.load(send("POST", path, json.dumps(arguments).encode()))
    return offered, urlsplit(offered["transfer_url"]).path


def copy_in(options: Options, machine: str, path: str) -> Json:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        base = os.path.basename(member.name)
        return None if any(fnmatch.fnmatch(base, each) for each in options.exclude) else member

    target = target_of(options.source, path, into=is_directory(machine, path))
    directory, name = (target, ".") if os.path.isdir(options.source) else os.path.split(target)
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.add(os.path.realpath(options.source), name, filter=wanted)
        _, url = offer(machine, "in", destination=directory or ".", overwrite=options.overwrite)
        return told(json.load(send("PUT", url, file)))


def copy_out(options: Options, machine: str, path: str) -> Json:
    arguments = {name: getattr(options, name) for name in ("branch", "changed_only", "exclude")}
    offered, url = offer(machine, "out", source=path, **arguments)
    target = target_of(path, options.destination, into=os.path.isdir(options.destination))
    with tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(send("GET", url), file)
        file.seek(0)
        if branch := offered["branch"]:
            fetch = ["git", "-C", options.destination, "fetch", file.name, f"{branch}:{branch}"]
            subprocess.run(fetch, check=True)
            return offered
        with tarfile.open(fileobj=file) as archive:
            if not is_directory(machine, path):
                target, name = os.path.split(target)
                for member in archive:
                    member.name = name
            archive.extractall(target or ".", filter="data")
    return offered


def list_tools(options: Options) -> None:
    for tool in mcp("tools/list")["tools"]:
        if options.tool is None:
            print(tool["name"], tool["title"], sep="\t")
        elif options.tool == tool["name"]:
            print(tool["description"], json.dumps(tool["inputSchema"], indent=1), sep="\n")


def call(options: Options) -> None:
    result = mcp("tools/call", name=options.tool, arguments=options.arguments)
    text = result["content"][0]["text"]
    if result.get("isError"):
        raise RefusedError(text)
    print(json.dumps(result["structuredContent"]) if "structuredContent" in result else text)


def parser() -> argparse.ArgumentParser:
    def add(
        group: Any, name: str, action: Callable[[Options], int | None], text: str, *required: str
    ) -> Callable[..., object]:
        command: argparse.ArgumentParser = group.add_parser(name, help=text, description=text)
        command.set_defaults(action=action)
        for each in required:
            command.add_argument(each)
        return command.add_argument

    many: Json = {"action": "append", "default": []}
    whole = argparse.ArgumentParser("firecell", description=__doc__)
    top = whole.add_subparsers(required=True)
    machine = top.add_parser("machine", help="Make and use machines.").add_subparsers(required=True)

    argument = add(machine, "new", new, "Create a machine, and print its name.")
    argument("name", nargs="?")
    argument("--image")
    argument("--egress", metavar="ENTRY", **many)
    argument("--env", metavar="NAME=VALUE", **many)
    for flag in ("--vcpus", "--memory-mib", "--disk-gib", "--lifetime-s"):
        argument(flag, type=int)

    add(machine, "list", list_machines, "List your machines.")("--json", action="store_true")

    argument = add(machine, "exec", run, "Run a command, and exit with its code.", "machine")
    argument("command", nargs="+", help="After --. Joined by spaces, for bash.")
    argument("--user")
    argument("--timeout-s", type=float, default=86400)
    argument("--credentials", metavar="NAME", **many)
    argument("--env", metavar="NAME=VALUE", **many)

    argument = add(machine, "fork", fork, "Make live copies, and print their names.", "machine")
    argument("name", nargs="?")
    argument("--count", type=int)

    text = "Copy a file or a directory to or from MACHINE:PATH. Skips secrets."
    argument = add(machine, "cp", copy, text, "source", "destination")
    argument("--exclude", metavar="NAME", help="A pattern, such as node_modules.", **many)
    argument("--overwrite", action="store_true", help="Replace what the machine has changed.")
    argument("--changed-only", action="store_true", help="Since it was copied in.")
    argument("--branch", help="Bring a checkout's work out as this branch of the destination.")

    argument = add(machine, "remove", remove, "Destroy a machine.", "machine")
    argument("--replace-with", metavar="FORK", help="One to take its name.")
    argument("-y", "--yes", action="store_true", help="Accepted, though it never asks.")

    add(top, "tools", list_tools, "List the tools, or describe one.")("tool", nargs="?")
    argument = add(top, "call", call, "Call a tool, and print its result.", "tool")
    argument("arguments", nargs="?", type=json.loads, default={}, help="A JSON object.")
    return whole


def main() -> int | str:
    options = parser().parse_args()
    try:
        return options.action(options) or 0
    except RefusedError as error:
        return str(error)
    except (OSError, http.client.HTTPException, tarfile.TarError) as error:
        return f"That failed: {error}. This command works only in a run that was given --delegate."
    except subprocess.CalledProcessError as error:
        return error.returncode
    except KeyboardInterrupt:
        return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
