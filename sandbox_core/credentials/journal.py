"""The secrets that are out and must be accounted for. Everything here blocks.

A lease can be the secret itself, so this is kept apart from the store, for its owner alone.
"""

import logging
import os
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sandbox_core.system.files import sync_path

logger = logging.getLogger(__name__)


class LeaseRecord(BaseModel):
    """Stored, so fields can only be added."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    id: str
    provider: str
    credential: str
    settings: dict[str, Any] = Field(repr=False)
    tenant: str
    machine: str
    machine_id: str
    job: str
    timeout_s: float
    # Whether the guest has the secret itself.
    in_guest: bool
    lease: str | None = Field(None, repr=False)
    expires_at: float | None = None

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


class LeaseJournal:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load(self) -> list[LeaseRecord]:
        records = []
        for path in self._directory.glob("*"):
            try:
                records.append(LeaseRecord.model_validate_json(path.read_bytes()))
            except (OSError, ValidationError):
                logger.error("The lease %s cannot be read. Revoke it by hand, and remove it", path)
        return records

    def add(self, record: LeaseRecord) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        # In place, since a draft that a crash had left would be worth reading too.
        path = self._directory / f"{record.id}.json"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(record.model_dump_json().encode())
        sync_path(path)
        sync_path(self._directory)

    def remove(self, record: LeaseRecord) -> None:
        for path in self._directory.glob(f"{record.id}.*"):
            path.unlink(missing_ok=True)
