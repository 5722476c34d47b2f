"""A real gRPC service, whose messages are plain bytes, and calls of each kind to it.

As a program it serves (`serve PORT CERTIFICATE KEY`), or makes the calls (`call TARGET [TOKEN]`).
"""

import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

TIMEOUT_S = 60


def _login(context):
    return dict(context.invocation_metadata()).get("authorization", "nobody")


def _who(request, context):
    login = _login(context)
    context.send_initial_metadata([("seen", login)])
    context.set_trailing_metadata([("seen", login), ("seen-bin", login.encode())])
    return request + login.encode()


def _chat(requests, context):
    for request in requests:
        yield request + _login(context).encode()


def _fail_late(request, context):
    yield b"first"
    context.abort(grpc.StatusCode.DATA_LOSS, f"late for {_login(context)}")


def _fail_at_once(request, context):
    context.abort(grpc.StatusCode.NOT_FOUND, f"at once for {_login(context)}")


@contextmanager
def serving(port=0, certificate=None, key=None, **how):
    methods = {
        "Who": grpc.unary_unary_rpc_method_handler(_who),
        "Chat": grpc.stream_stream_rpc_method_handler(_chat),
        "FailLate": grpc.unary_stream_rpc_method_handler(_fail_late),
        "FailAtOnce": grpc.unary_unary_rpc_method_handler(_fail_at_once),
    }
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(
            threads, [grpc.method_handlers_generic_handler("Echo", methods)], **how
        )
        if certificate:
            keys = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
            server.port = server.add_secure_port(f"127.0.0.1:{port}", keys)
        else:
            server.port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        try:
            yield server
        finally:
            server.stop(None).wait()


class Chat:
    """Each answer is awaited before the next is asked for, so none may be held back."""

    def __init__(self, channel, **how):
        self._said = queue.Queue()
        self.call = channel.stream_stream("/Echo/Chat")(iter(self._said.get, None), **how)

    def say(self, text):
        self._said.put(text.encode())
        return next(self.call).decode()

    def close(self):
        self._said.put(None)


def failure(call):
    try:
        call()
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
    return None


def call_each(channel, token=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    how = {"metadata": metadata, "timeout": TIMEOUT_S}
    answer, call = channel.unary_unary("/Echo/Who").with_call(b"I am ", **how)
    trailers = dict(call.trailing_metadata())
    chat = Chat(channel, **how)
    said = [chat.say("one "), chat.say("two ")]
    chat.close()
    late = channel.unary_stream("/Echo/FailLate")(b"", **how)
    return {
        "unary": [answer.decode(), dict(call.initial_metadata())["seen"], trailers["seen"]],
        "binary trailer": trailers["seen-bin"].decode(),
        "chat": [*said, chat.call.code().name],
        "late": [next(late).decode(), *failure(lambda: next(late))],
        "at once": failure(lambda: channel.unary_unary("/Echo/FailAtOnce")(b"", **how)),
    }


def expected(login):
    """What `call_each` gives if the server's word for the login arrives as `login`."""
    return {
        "unary": [f"I am {login}", login, login],
        "binary trailer": login,
        "chat": [f"one {login}", f"two {login}", "OK"],
        "late": ["first", "DATA_LOSS", f"late for {login}"],
        "at once": ["NOT_FOUND", f"at once for {login}"],
    }


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        with serving(sys.argv[2], *map(Path, sys.argv[3:])):
            print("ready", flush=True)
            sys.stdin.read()
    else:
        with grpc.secure_channel(sys.argv[2], grpc.ssl_channel_credentials()) as channel:
            print(json.dumps(call_each(channel, *sys.argv[3:])))
