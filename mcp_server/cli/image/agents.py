"""Images that add a coding agent to another, from the agent's own npm package."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mcp_server.cli.image import keeping, scripts
from mcp_server.cli.image.workshop import NewImage, open_workshop, workshop_request
from mcp_server.cli.operator import Operator
from mcp_server.cli.terminal import tell, tell_progress
from policies.names import MAX_NAME_CHARS
from sandbox_core.concurrency import clock
from sandbox_core.config import load_config
from sandbox_core.errors import FirecellError, invalid_argument, policy_denied
from sandbox_core.home import cache_directory
from sandbox_core.images import base, custom, extra
from sandbox_core.images.cache import LOCK_WAIT_S, Cache, entry_name
from sandbox_core.images.kit import file_identity
from sandbox_core.system.locks import try_lock, wait_for_lock

# Each by the name of the program that it installs.
PACKAGES = {
    "claude": "@anthropic-ai/claude-code",
    "codex": "@openai/codex",
    "gemini": "@google/gemini-cli",
}
LATEST = "latest"
# Not a range, and not a URL or a path, which npm would also take.
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?|[a-z][a-z-]+")
_DIGEST_CHARS = 8


@dataclass(frozen=True)
class AgentImage:
    """Its methods block, and run event loops of their own."""

    operator: Operator
    agent: str
    parent: str

    def __post_init__(self) -> None:
        if self.agent not in PACKAGES:
            raise invalid_argument(
                f"There is no agent {self.agent!r} to install. Use one of: {', '.join(PACKAGES)}."
            )

    @property
    def name(self) -> str:
        """It ends in a digest, so that no image of the user's own has it by chance."""
        digest = entry_name(self.agent, self.parent)[-_DIGEST_CHARS:]
        return f"{self.agent}-on-{self.parent}"[: MAX_NAME_CHARS - _DIGEST_CHARS - 1] + f"-{digest}"

    def ensure(self) -> None:
        """Make it if it is missing or its parent has changed. A pinned version stays."""
        parent = self._parent_identity()
        if self._recipe().get("parent") == parent:
            return
        with self._turn():
            if (recipe := self._recipe()).get("parent") != parent:
                self._build(parent, recipe.get("version", LATEST))

    def install(self, version: str) -> None:
        if not _VERSION.fullmatch(version):
            raise invalid_argument(f"{version!r} is no version. Write one like 1.2.3, or latest.")
        parent = self._parent_identity()
        with self._turn():
            self._build(parent, version)

    @property
    def _image(self) -> NewImage:
        return NewImage(self.operator, self.name, replace=True)

    def _recipe(self) -> dict[str, str]:
        """Empty if there is no image, or nothing is known of it."""
        disk = self._image.disk
        try:
            recipe = json.loads(keeping.recipe_file(disk).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return recipe if isinstance(recipe, dict) and disk.exists() else {}

    def _parent_identity(self) -> str:
        home, tenant = self.operator.home, self.operator.tenant
        if not custom.is_built_in(home, tenant, self.parent):
            return file_identity(custom.find(home, tenant, self.parent))
        cache, mirror = Cache(cache_directory()), load_config(home).debian_mirror
        if self.parent == base.NAME:
            return file_identity(clock.run(base.ensure, cache, mirror, tell_progress) / base.DISK)
        return file_identity(clock.run(extra.ensure, self.parent, cache, mirror, tell_progress))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        lock = self._image.disk.with_name(f".{self.name}.lock")
        self.operator.home.create()
        lock.parent.mkdir(parents=True, exist_ok=True)
        with try_lock(lock) as taken:
            if taken:
                yield
                return
        tell(f"Waiting for another process that is installing {self.agent}")
        with wait_for_lock(lock, LOCK_WAIT_S):
            yield

    def _build(self, parent_identity: str, version: str) -> None:
        package = PACKAGES[self.agent]
        request = workshop_request({"image": self.parent, "egress": ["@npm"]})
        variables = {"AGENT": self.agent, "PACKAGE": package, "VERSION": version}

        async def make(draft: Path) -> None:
            async with open_workshop(self.operator, request) as machine:
                await machine.run(f"Installing {package}", scripts.INSTALL_AGENT, variables)
                await machine.pack("/", draft)

        tell(f"Installing {package}@{version} on the image {self.parent}. Later runs reuse it.")
        try:
            self._image.make(make)
        except FirecellError as error:
            if error.code != "policy_denied":
                raise
            raise policy_denied(
                f"To install {self.agent}, the policy must have `allow_root = true` in [limits] "
                "and `@npm` in [egress] allow. Runs need neither, so you may take them away after "
                f"`firecell image agent {self.agent} --from {self.parent}`. The refusal was: "
                f"{error.message}"
            ) from error
        recipe = {"parent": parent_identity, "version": version}
        keeping.recipe_file(self._image.disk).write_text(json.dumps(recipe), encoding="utf-8")
