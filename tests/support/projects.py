"""A project that is copied to and from a real machine."""

import os
import subprocess


class Project:
    """A directory in the workspace, and one of the same name in the guest."""

    def __init__(self, machine, path):
        self.machine = machine
        self.path = path
        self.name = path.name

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def read(self, name):
        return (self.path / name).read_text()

    def on_host(self, script):
        """Git runs with no settings of this host's."""
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        for role in ("AUTHOR", "COMMITTER"):
            environment |= {f"GIT_{role}_NAME": "A", f"GIT_{role}_EMAIL": "a@example.com"}
        return subprocess.check_output(
            ["bash", "-ec", script], cwd=self.path, env=environment, text=True
        )

    async def run(self, command):
        return await self.machine.run(command, cwd=f"/home/agent/{self.name}")

    async def copy_in(self, **arguments):
        paths = {"source": self.name, "destination": self.name}
        return await self.machine.call("copy_in", **paths | arguments)

    async def copy_out(self, **arguments):
        paths = {"source": self.name, "destination": self.name}
        return await self.machine.call("copy_out", **paths | arguments)

    async def changes(self, **arguments):
        result = await self.copy_out(changed_only=True, **arguments)
        return result["files"], result["deleted"], result["conflicts"]
