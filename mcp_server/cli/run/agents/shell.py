"""bash, for a person who wants a run without an agent."""

import re
from collections.abc import Sequence

from mcp_server.cli.run.agents.agent import Agent, Project
from mcp_server.cli.run.agents.personal import PersonalFiles

_TAKES_A_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")


class Shell(Agent):
    name = "shell"
    title = "bash"
    memory_mib = 1024

    def argv(self, arguments: Sequence[str]) -> list[str]:
        return ["bash", *arguments]

    def is_headless(self, arguments: Sequence[str]) -> bool:
        """As it is with a command or a script, either of which is a word that is no option."""
        words = iter(arguments)
        for word in words:
            if _TAKES_A_VALUE.fullmatch(word):
                next(words, None)
            elif word in ("--help", "--version") or not word.startswith(("-", "+")):
                return True
        return False

    def configure(self, files: PersonalFiles, project: Project) -> None:
        """Nothing comes along: a shell's start-up files are where people keep their tokens."""
