"""Each tenant's policy, as it stands at the moment of a call."""

from anyio import to_thread

from policies.policy import Policy, PolicyFile
from policies.toml_file import BadFileError
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home


class Policies:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._files: dict[str, PolicyFile] = {}

    async def current(self, tenant: str) -> Policy:
        file = self._files.setdefault(tenant, PolicyFile(self._home.policy(tenant)))
        try:
            return await to_thread.run_sync(file.current)
        except BadFileError as error:
            raise FirecellError(
                "policy_denied", f"There is no usable policy until the operator fixes it: {error}"
            ) from error

    def notes(self, tenant: str) -> list[str]:
        """A warning, if the last look at the file found it bad."""
        file = self._files.get(tenant)
        if file is None or file.problem is None:
            return []
        return [f"The policy file has an error, so its last good version applies: {file.problem}"]
