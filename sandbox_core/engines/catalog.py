"""What each engine can do and what it keeps in a bundle, known without having it installed."""

from typing import Literal, NamedTuple

from policies.limits import Boundary
from sandbox_core.engines.gvisor import files as gvisor
from sandbox_core.engines.layers import forms
from sandbox_core.engines.vmm import files as vmm

EngineName = Literal["firecracker", "gvisor", "qemu"]


class Layout(NamedTuple):
    """The names of an engine's files in a bundle."""

    # What a guest starts from. These never change, and all its descendants share them.
    boot: tuple[str, ...]
    # Its processes as they were saved. These never change either.
    saved: tuple[str, ...]
    # Those that a running guest writes to.
    writable: tuple[str, ...]
    # Those of `saved` of which a restored guest makes a copy for itself.
    unpacked: tuple[str, ...] = ()
    # Those that may instead be kept in layers.
    layered: tuple[str, ...] = ()

    def state_names(self) -> set[str]:
        """Of all the files that can hold a guest's processes and disk."""
        return {*self.saved, *self.writable}.union(*map(forms.all_names, self.layered))


class Capabilities(NamedTuple):
    boundary: Boundary
    # Whether a guest's kernel is Linux itself. Then it can run systemd and Docker, has a clock of
    # its own to set, and honours the capabilities of an image's files.
    runs_linux: bool
    # Whether a guest's files outlive a crash of its process, as a persistent machine's must. On
    # every engine, those of a saved state outlive the engine's release.
    keeps_disk: bool
    layout: Layout


_VMM_LAYOUT = Layout(vmm.BOOT_FILES, (vmm.MEMORY, vmm.STATE), (vmm.DISK,), layered=vmm.LAYERED)
_GVISOR_LAYOUT = Layout(gvisor.BOOT_FILES, gvisor.SAVED, (), (gvisor.SAVED_CONTENTS,))

CAPABILITIES: dict[EngineName, Capabilities] = {
    "firecracker": Capabilities("kvm", runs_linux=True, keeps_disk=True, layout=_VMM_LAYOUT),
    "gvisor": Capabilities("gvisor", runs_linux=False, keeps_disk=False, layout=_GVISOR_LAYOUT),
    "qemu": Capabilities("emulated", runs_linux=True, keeps_disk=True, layout=_VMM_LAYOUT),
}
