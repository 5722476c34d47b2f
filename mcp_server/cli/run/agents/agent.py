"""What every agent has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class McpServer:
    """As the guest reaches it: by a `url` with streamable HTTP, or else by a `command`."""

    url: str | None = None
    command: Sequence[str] = ()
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

    @abstractmethod
    def argv(self, arguments: Sequence[str]) -> list[str]:
        """Its command in the guest, which passes on the user's `arguments` unchanged."""

    @abstractmethod
    def is_headless(self, arguments: Sequence[str]) -> bool:
        """Whether these make it do one task and exit, with no need of a terminal."""
