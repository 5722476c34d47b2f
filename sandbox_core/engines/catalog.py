"""What each engine can do and what it keeps in a bundle, known without having it installed."""

from typing import Literal, NamedTuple

from sandbox_core.engines.vmm import files

EngineName = Literal["firecracker", "qemu"]
Boundary = Literal["kvm", "emulated"]


class Layout(NamedTuple):
    """The names of an engine's files in a bundle."""

    # What a guest starts from. These never change, and all its descendants share them.
    boot: tuple[str, ...]
    # Its processes as they were saved. These never change either.
    saved: tuple[str, ...]
    # Those that a running guest writes to.
    writable: tuple[str, ...]


class Capabilities(NamedTuple):
    boundary: Boundary
    # Whether a guest that has lost its processes can be booted again with its files.
    boots_from_disk: bool
    layout: Layout


_VMM_LAYOUT = Layout(files.BOOT_FILES, (files.MEMORY, files.STATE), (files.DISK,))

CAPABILITIES: dict[EngineName, Capabilities] = {
    "firecracker": Capabilities("kvm", boots_from_disk=True, layout=_VMM_LAYOUT),
    "qemu": Capabilities("emulated", boots_from_disk=True, layout=_VMM_LAYOUT),
}
