"""What a node has. Its coordinator stores this, so fields can only be added."""

from pydantic import AliasChoices, BaseModel, Field

from policies.limits import Limits
from policies.network.permissions import NetworkPermissions
from sandbox_core.api.base import Name
from sandbox_core.api.machines import MachineState
from sandbox_core.engines.bundle import Manifest
from sandbox_core.engines.catalog import CAPABILITIES, EngineName
from sandbox_core.store.tables import HandoverRow, SavedRow


class Platform(BaseModel, frozen=True):
    """Saved memory is sure to load only where all of this is as it was."""

    backend: EngineName
    vmm_version: str
    cpu: str
    cpu_features: tuple[str, ...] = ()
    # That of the node's other engine, for what this one cannot honour.
    fallback: "Platform | None" = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Platform":
        return cls.model_validate(manifest.model_dump())

    def can_take(self, manifest: Manifest, source: "Platform | None") -> bool:
        """What was saved before an upgrade does as well here as on a `source` that is alike."""
        own = self._for(manifest)
        if own is None or not set(manifest.cpu_features) <= set(own.cpu_features):
            return False
        alike = filter(None, (Platform.of(manifest), source and source._for(manifest)))
        return any((each.vmm_version, each.cpu) == (own.vmm_version, own.cpu) for each in alike)

    def _for(self, manifest: Manifest) -> "Platform | None":
        if self.backend == manifest.backend:
            return self
        return self.fallback and self.fallback._for(manifest)

    def can_boot(self, limits: Limits, *, persistent: bool, runs_systemd: bool) -> bool:
        able = CAPABILITIES[self.backend]
        honours = (able.keeps_disk or not persistent) and (able.runs_linux or not runs_systemd)
        if honours and limits.allows(able.boundary):
            return True
        return self.fallback is not None and limits.allow_emulated


class InventoryMachine(BaseModel):
    tenant: Name
    name: Name
    id: str
    ancestors: str
    parent: str | None
    manifest: Manifest
    state: MachineState
    is_awake: bool
    created_at: float
    # None for a persistent machine.
    expires_at: float | None
    permissions: NetworkPermissions = Field(validation_alias=AliasChoices("permissions", "reach"))
    networks: list[str]
    # Those of its exposed ports that policy allows now.
    labels: list[str]
    # The size of each, in bytes.
    checkpoints: dict[str, int]
    former_nodes: list[Name]
    # The `labels` that it was created with.
    own_labels: dict[str, str] = {}

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class Inventory(BaseModel):
    machines: list[InventoryMachine] = []
    # Without their jobs, ceilings and variables.
    snapshots: list[SavedRow] = []
    # By tenant.
    images: dict[Name, list[str]] = {}
    # Of the granted calls that are under way.
    claims: list[str] = []
    # Of the transfers that it offers, or has fetched and not yet committed.
    tickets: list[str] = []
    handovers: list[HandoverRow] = Field(
        [], validation_alias=AliasChoices("handovers", "departures")
    )
    # None until it has set up.
    platform: Platform | None = None
    max_awake_memory_mib: int = 0
