"""Claude Code."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from mcp_server.cli.image.scripts import AGENT_PROGRAMS
from mcp_server.cli.run.agents.agent import HELP_OPTIONS, Agent, Project, has_option
from mcp_server.cli.run.agents.personal import PersonalFiles, directory_from

# Older releases keep these in .claude.json, and newer ones in settings.json.
_PREFERENCES = {"theme": str, "editorMode": str, "verbose": bool, "autoCompactEnabled": bool}
_SETTINGS = {
    **_PREFERENCES,
    "model": str,
    "effortLevel": str,
    "alwaysThinkingEnabled": bool,
    "outputStyle": str,
    "language": str,
    "includeCoAuthoredBy": bool,
    "attribution.commit": str,
    "attribution.pr": str,
    "spinnerTipsEnabled": bool,
    "prefersReducedMotion": bool,
    "permissions.deny": list,
}
_OUR_SETTINGS = {
    "skipDangerousModePermissionPrompt": True,
    "enableAllProjectMcpServers": True,
    # The proxy decides what may be fetched, and this check would ask a host that is refused.
    "skipWebFetchPreflight": True,
}
# In a terminal it asks whether to use a key whose last 20 characters it has not seen. A placeholder
# is known only once the job has started.
_APPROVE_KEY = """
const fs = require("fs"), path = `${process.env.HOME}/.claude.json`;
const state = JSON.parse(fs.readFileSync(path, "utf8"));
state.customApiKeyResponses = {approved: [process.env.ANTHROPIC_API_KEY.slice(-20)], rejected: []};
fs.writeFileSync(path, JSON.stringify(state));
"""
_IN_A_TERMINAL = f"""[ -z "$ANTHROPIC_API_KEY" ] || node -e '{_APPROVE_KEY}'; exec "$@" """
# `--continue` passes over a conversation that was headless, but its id opens it. If it was
# interrupted before it had one, it starts afresh.
_WITH_LAST_CONVERSATION = """
last=$(ls -t ~/.claude/projects/*/*.jsonl 2> /dev/null | head -n 1)
[ -z "$last" ] || set -- "$@" --resume "$(basename "$last" .jsonl)"
"""


class Claude(Agent):
    name = "claude"
    title = "Claude Code"
    env = MappingProxyType(
        {
            # Updates, telemetry and error reports.
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
            "DISABLE_INSTALLATION_CHECKS": "1",
        }
    )
    continue_arguments = ("--continue",)

    def argv(self, arguments: Sequence[str]) -> list[str]:
        has_mode = has_option(arguments, ["--permission-mode"])
        argv = [
            f"{AGENT_PROGRAMS}/claude",
            # Here, because a project's settings would win over the user's.
            *("--settings", '{"sandbox":{"enabled":false}}'),
            f"--{'allow-' if has_mode else ''}dangerously-skip-permissions",
        ]
        if tuple(arguments) == self.continue_arguments:
            return ["sh", "-c", _WITH_LAST_CONVERSATION + _IN_A_TERMINAL, self.name, *argv]
        if self.is_headless(arguments):
            return [*argv, *arguments]
        return ["sh", "-c", _IN_A_TERMINAL, self.name, *argv, *arguments]

    def is_headless(self, arguments: Sequence[str]) -> bool:
        return has_option(arguments, ["-p", "-cp", "--print", "-v", *HELP_OPTIONS])

    def configure(self, files: PersonalFiles, project: Project) -> None:
        source = directory_from("CLAUDE_CONFIG_DIR", Path.home() / ".claude")
        files.copy(source / "CLAUDE.md", ".claude/CLAUDE.md")
        files.copy(source / "keybindings.json", ".claude/keybindings.json")
        for name in ("rules", "commands", "agents", "output-styles"):
            files.copy_all(source / name, f".claude/{name}", ".md")
        files.copy_skills(source / "skills", ".claude/skills")

        settings = files.read_settings(source / "settings.json", json.loads, _SETTINGS)
        files.write(".claude/settings.json", json.dumps(settings | _OUR_SETTINGS))

        state_file = directory_from("CLAUDE_CONFIG_DIR", Path.home()) / ".claude.json"
        state = files.read_settings(state_file, json.loads, _PREFERENCES)
        state["hasCompletedOnboarding"] = True
        state["projects"] = {
            project.directory: {
                "hasTrustDialogAccepted": True,
                "hasCompletedProjectOnboarding": True,
                "hasClaudeMdExternalIncludesApproved": True,
                "hasClaudeMdExternalIncludesWarningShown": True,
            }
        }
        if server := project.mcp_server:
            state["mcpServers"] = {server.name: {"type": "http", "url": server.url}}
        files.write(".claude.json", json.dumps(state))
