"""Reading a provider's settings, and the secrets that they point to."""

import json
import os
import stat
from pathlib import Path
from typing import TypeVar

from anyio import to_thread

from policies.credentials.sources import SecretSource
from policies.credentials.tables import Credential
from sandbox_core.credentials.provider import Order, ProviderError
from sandbox_core.system.files import opened
from sandbox_core.system.programs import capture_program

MAX_SECRET_BYTES = 64 * 1024
# Shorter than the issuer's deadline, whose message would not name the command.
COMMAND_TIMEOUT_S = 10

_C = TypeVar("_C", bound=Credential)


def read_settings(order: Order, table: type[_C]) -> _C:
    # The settings spell out this default, which delivery = "env" refuses once it is written.
    settings = {key: value for key, value in order.settings.items() if key != "headers"}
    return table.model_validate_json(json.dumps(settings))


async def read_secret(source: SecretSource, what: str) -> str:
    """`what` names it in an error, which quotes neither the secret nor its place."""
    if source.from_file is not None:
        text = await to_thread.run_sync(_read_file, source.from_file, what, abandon_on_cancel=True)
    elif source.from_env is not None:
        if source.from_env not in os.environ:
            raise ProviderError(
                f"The variable with its {what} is not set for the daemon. Have the operator set "
                "the one that from_env names where the daemon is started, and run "
                "`firecell daemon stop`."
            )
        text = os.environ[source.from_env]
    else:
        assert source.from_command is not None
        text = await _run(source.from_command, what)
    secret = text.removeprefix("\ufeff").rstrip("\r\n")
    if not secret:
        raise ProviderError(f"Its {what} is empty. Have the operator check where it comes from.")
    return secret


def _read_file(path: Path, what: str) -> str:
    def unusable(why: str) -> ProviderError:
        return ProviderError(f"The file with its {what} {why}. Have the operator check from_file.")

    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        with opened(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise unusable("is not a regular file")
            with open(descriptor, "rb", closefd=False) as file:
                content = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise unusable(f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise unusable("has an impossible path") from None
    if len(content) > MAX_SECRET_BYTES:
        raise unusable(f"is over {MAX_SECRET_BYTES // 1024} KiB")
    try:
        return content.decode(json.detect_encoding(content))  # PowerShell's `>` writes UTF-16.
    except UnicodeDecodeError:
        raise unusable("is not UTF-8 text") from None


async def _run(command: tuple[str, ...], what: str) -> str:
    printed = await capture_program(
        command, environment=os.environ, timeout_s=COMMAND_TIMEOUT_S, max_bytes=MAX_SECRET_BYTES
    )
    if printed is None:
        raise ProviderError(
            f"The command for its {what} is missing, failed, printed too much or took over "
            f"{COMMAND_TIMEOUT_S} s. Have the operator run from_command by hand."
        )
    return printed
