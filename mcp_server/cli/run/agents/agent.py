"""What every agent has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import MappingProxyType
from typing import Literal

from mcp_server.cli.run.agents.personal import PersonalFiles

HELP_OPTIONS = ("-h", "--help", "--version")


@dataclass(frozen=True)
class McpServer:
    """As the guest reaches it, by Streamable HTTP."""

    url: str
    name: str = "firecell"


@dataclass(frozen=True)
class Project:
    """`directory` is the absolute path in the guest at which the agent starts."""

    directory: str
    mcp_server: McpServer | None = None


class Agent(ABC):
    name: str
    title: str
    memory_mib = 2048
    env: Mapping[str, str] = MappingProxyType({})
    # They open its last conversation in a terminal.
    continue_arguments: Sequence[str] = ()
    # It ends a headless run so that its conversation can be continued.
    stop_signal: Literal["INT", "KILL"] = "INT"

    @abstractmethod
    def argv(self, arguments: Sequence[str]) -> list[str]:
        """Its command in the guest, which passes on the user's `arguments` unchanged."""

    @abstractmethod
    def is_headless(self, arguments: Sequence[str]) -> bool:
        """Whether these make it do one task and exit, with no need of a terminal."""

    @abstractmethod
    def configure(self, files: PersonalFiles, project: Project) -> None:
        """Choose what its home in the guest starts with. Blocks."""


def has_option(arguments: Sequence[str], options: Collection[str]) -> bool:
    """Also as `--option=value`. What follows `--` is no option."""
    words = takewhile(lambda word: word != "--", arguments)
    return any(word.partition("=")[0] in options for word in words)
