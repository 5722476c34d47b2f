"""The `[limits]` table of a policy, and the decisions that follow from it."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

# A century: as good as forever, yet an expiry that far off still fits in a datetime.
LONGEST_LIFETIME_S = 100 * 365 * 24 * 60 * 60

Boundary = Literal["kvm", "gvisor", "emulated"]
RefusalCode = Literal["policy_denied", "limit_reached"]


class Refusal(Exception):  # noqa: N818 (a decision, not a fault)
    """Policy says no. The message gives what was refused, the rule, and what would allow it."""

    def __init__(self, message: str, code: RefusalCode = "policy_denied") -> None:
        super().__init__(message)
        self.code = code


class Limits(BaseModel):
    """The most that one tenant may ask for. Each method raises Refusal for a request beyond it."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    machines: int = Field(ge=0)
    # Declared before the default lifetime, whose validator sees only earlier fields.
    max_lifetime_s: int = Field(ge=1, le=LONGEST_LIFETIME_S)
    default_lifetime_s: int = Field(ge=1)
    allow_persistent: bool
    allow_root: bool
    allow_emulated: bool
    allow_gvisor: bool
    max_vcpus: int = Field(ge=1)
    max_memory_mib: int = Field(ge=1)
    max_disk_gib: int = Field(ge=1)
    max_saved_states: int = Field(ge=0)
    max_saved_mib: int = Field(ge=0)
    idle_hibernate_s: int = Field(ge=0)
    # Over all of the tenant's machines, awake or not. None is no limit.
    total_vcpus: int | None = Field(None, ge=0)
    total_memory_mib: int | None = Field(None, ge=0)
    total_disk_gib: int | None = Field(None, ge=0)
    machine_hours_per_month: float | None = Field(None, ge=0, allow_inf_nan=False)
    audit_mib_per_day: int = Field(ge=1, le=10**9)
    requests_per_s: int = Field(ge=1, le=10**6)
    concurrent_calls: int = Field(ge=1)

    @model_validator(mode="before")
    @classmethod
    def _gvisor_follows_emulated(cls, values: object) -> object:
        """So that a policy which asked for a hardware boundary gets nothing less."""
        if isinstance(values, dict):
            return {"allow_gvisor": values.get("allow_emulated") is True, **values}
        return values

    @field_validator("default_lifetime_s")
    @classmethod
    def _default_is_within_maximum(cls, default_s: int, info: ValidationInfo) -> int:
        max_s = info.data.get("max_lifetime_s")
        if max_s is not None and default_s > max_s:
            raise PydanticCustomError(
                "default_above_maximum",
                "is above limits.max_lifetime_s = {max_s}",
                {"max_s": max_s, "remedy": "Lower it, or raise the maximum"},
            )
        return default_s

    def check_size(self, *, vcpus: int, memory_mib: int, disk_gib: int) -> None:
        _check_at_most(
            ("vcpus", vcpus, self.max_vcpus),
            ("memory_mib", memory_mib, self.max_memory_mib),
            ("disk_gib", disk_gib, self.max_disk_gib),
        )

    def check_count(self, *, existing: int, adding: int) -> None:
        excess = existing + adding - self.machines
        if excess <= 0:
            return
        raise_it = f"the operator to raise that limit to {existing + adding}"
        if excess <= existing:
            remedy = f"Destroy {_machines(excess)}, or ask {raise_it}"
        else:
            remedy = f"Ask {raise_it}"
        raise Refusal(
            f"Adding {_machines(adding)} to the existing {existing} is refused by "
            f"limits.machines = {self.machines}. {remedy}.",
            code="limit_reached",
        )

    def check_totals(self, totals: Mapping[str, int]) -> None:
        """`totals` has each part of a size, summed over the tenant's machines and the new ones."""
        for name, total in totals.items():
            most = getattr(self, f"total_{name}")
            if most is not None and total > most:
                raise Refusal(
                    f"This would bring your machines to {name} = {total} in all, which is refused "
                    f"by limits.total_{name} = {most}. Destroy a machine, ask for a smaller one, "
                    "or ask the operator to raise that limit.",
                    code="limit_reached",
                )

    def check_hours(self, used_hours: float) -> None:
        most = self.machine_hours_per_month
        if most is not None and used_hours >= most:
            raise Refusal(
                f"Your machines have run for all of limits.machine_hours_per_month = {most:g}, so "
                "they are hibernated and none can start. Wait for the next month (UTC), or ask "
                "the operator to raise that limit.",
                code="limit_reached",
            )

    def check_saved(self, *, count: int, size_bytes: int) -> None:
        """For all of a tenant's checkpoints and snapshots, with the one that it asks for."""
        size_mib = -(-size_bytes // 2**20)
        for rule, wanted, most, unit in (
            ("max_saved_states", count, self.max_saved_states, ""),
            ("max_saved_mib", size_mib, self.max_saved_mib, " MiB"),
        ):
            if wanted > most:
                raise Refusal(
                    f"This would bring your checkpoints and snapshots to {wanted}{unit}, which is "
                    f"refused by limits.{rule} = {most}. Remove one with delete_saved_state, or "
                    "ask the operator to raise that limit.",
                    code="limit_reached",
                )

    def lifetime_s(self, requested: int | None) -> int:
        """Return the lifetime to grant. One too long is refused, so nothing expires by surprise."""
        if requested is None:
            return self.default_lifetime_s
        _check_at_most(("lifetime_s", requested, self.max_lifetime_s))
        return requested

    def check_extension(self, *, age_s: float, lifetime_s: int) -> None:
        left_s = int(self.max_lifetime_s - age_s)
        if lifetime_s > left_s:
            ask = f"Ask for at most {left_s}" if left_s > 0 else "Copy out what you need"
            raise Refusal(
                f"lifetime_s = {lifetime_s} from now is refused by limits.max_lifetime_s = "
                f"{self.max_lifetime_s}, which counts from the birth of this machine or of the "
                f"one that it was forked from. {ask}, or ask the operator to raise that limit."
            )

    def check_persistent(self) -> None:
        self._require("allow_persistent", "A persistent machine", "Give it a lifetime_s")

    def check_root(self) -> None:
        self._require("allow_root", "Acting as root, or as any other user,", 'Use the user "agent"')

    def allows(self, boundary: Boundary) -> bool:
        return {"kvm": True, "gvisor": self.allow_gvisor, "emulated": self.allow_emulated}[boundary]

    def check_boundary(self, boundary: Boundary) -> None:
        elsewhere = "Use a host where KVM works (`firecell doctor` explains this one)"
        if boundary == "emulated":
            what = "An emulated machine, which has no hardware boundary,"
            self._require("allow_emulated", what, elsewhere)
        elif boundary == "gvisor":
            why = "Unless it is set, it follows limits.allow_emulated."
            what = "A machine on gVisor, which has no hardware boundary,"
            self._require("allow_gvisor", what, f"{why} {elsewhere}")

    def _require(self, rule: str, what: str, alternative: str) -> None:
        if not getattr(self, rule):
            raise Refusal(
                f"{what} is refused by limits.{rule} = false. "
                f"{alternative}, or ask the operator to set that rule to true."
            )


def _check_at_most(*requests: tuple[str, int, int]) -> None:
    # Every excess goes into one refusal, so that the caller's next try can succeed.
    refusals = [
        f"{name} = {requested} is refused by limits.max_{name} = {maximum}. "
        f"Ask for at most {maximum}, or ask the operator to raise that limit."
        for name, requested, maximum in requests
        if requested > maximum
    ]
    if refusals:
        raise Refusal(" ".join(refusals))


def _machines(count: int) -> str:
    return "1 machine" if count == 1 else f"{count} machines"
