"""What an engine must do to start a guest. `Guest` has the rest of the interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from sandbox_core.engines.bundle import Bundle, Manifest, Size
from sandbox_core.engines.catalog import CAPABILITIES, Capabilities, EngineName
from sandbox_core.engines.guests import Guest
from sandbox_core.engines.launcher import Launcher
from sandbox_core.home import Home
from sandbox_core.images.kit import Kit
from sandbox_core.system.architecture import cpu_model

BOOT_TIMEOUT_S = 180


@dataclass
class Engine(ABC):
    """An installed program that runs the guests of one home.

    Each guest gets a new bundle, and belongs to the caller. What fails to start leaves nothing
    behind. `birth` is the saved bundle that the guest is to keep as its own beginning. With
    `consume`, it may take over the files of the bundle that it starts from, which is then spoiled
    as soon as it runs.
    """

    name: ClassVar[EngineName]

    home: Home
    launcher: Launcher
    version: str

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.name]

    @property
    def provenance(self) -> str:
        """Where its program came from, if an operator should know."""
        return ""

    async def shared_files(self, kit: Kit) -> Sequence[Path]:
        """Those on this host that a bundle from that kit is likely to have."""
        return kit.files

    def unused_bundle(self) -> Bundle:
        return Bundle.unused(self.home.bundles)

    def manifest(self, image: str, size: Size) -> Manifest:
        """Blocks the first time."""
        return Manifest(
            image=image, size=size, backend=self.name, vmm_version=self.version, cpu=cpu_model()
        )

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with anything that could change how a guest boots, or is saved."""

    @abstractmethod
    async def boot(self, kit: Kit, size: Size, timeout_s: float = BOOT_TIMEOUT_S) -> Guest:
        """With nothing but its image. Waits until the agent answers."""

    @abstractmethod
    async def restore(
        self,
        saved: Bundle,
        manifest: Manifest,
        *,
        birth: Bundle | None = None,
        consume: bool = False,
    ) -> Guest:
        """With the processes and files of `saved`. The guest has yet to be settled."""

    @abstractmethod
    async def boot_from_disk(
        self, old: Bundle, manifest: Manifest, *, birth: Bundle | None, consume: bool
    ) -> Guest:
        """With the files of `old` and no processes. Unless it `keeps_disk`, `old` is saved."""
