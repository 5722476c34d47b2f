"""Google's Gemini CLI."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from mcp_server.cli.editing import jsonc
from mcp_server.cli.image.scripts import AGENT_PROGRAMS
from mcp_server.cli.run.agents.agent import HELP_OPTIONS, Agent, Project, has_option
from mcp_server.cli.run.agents.personal import PersonalFiles, directory_from

_SETTINGS = {
    "model.name": str,
    "model.maxSessionTurns": int,
    "context.fileName": list,
    "general.vimMode": bool,
    "skills.disabled": list,
    "tools.exclude": list,
    "ui.theme": str,
    "ui.hideBanner": bool,
    "ui.hideFooter": bool,
    "ui.hideTips": bool,
    "ui.showLineNumbers": bool,
    "ui.inlineThinkingMode": str,
    "ui.accessibility.screenReader": bool,
}
_OUR_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "ide": {"hasSeenNudge": True},
}


class Gemini(Agent):
    name = "gemini"
    title = "Gemini CLI"
    env = MappingProxyType(
        {
            # These two win over a project's settings.
            "GEMINI_SANDBOX": "false",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            # Or it starts twice, to get a larger heap.
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
    )
    continue_arguments = ("--resume", "latest")
    # On any signal that it can catch it forgets the whole turn, and a headless run has only one.
    stop_signal = "KILL"

    def argv(self, arguments: Sequence[str]) -> list[str]:
        has_mode = has_option(arguments, ["-y", "--yolo", "--approval-mode"])
        ours = [] if has_mode else ["--approval-mode=yolo"]
        return [f"{AGENT_PROGRAMS}/gemini", *ours, *arguments]

    def is_headless(self, arguments: Sequence[str]) -> bool:
        return has_option(arguments, ["-p", "-yp", "--prompt", "-v", *HELP_OPTIONS])

    def configure(self, files: PersonalFiles, project: Project) -> None:
        home = directory_from("GEMINI_CLI_HOME", Path.home())
        source = home / ".gemini"
        settings = files.read_settings(source / "settings.json", jsonc.load, _SETTINGS)
        for name in dict.fromkeys(["GEMINI.md", *settings.get("context", {}).get("fileName", [])]):
            if name.endswith(".md") and name.isprintable() and "/" not in name:
                files.copy(source / name, f".gemini/{name}")
        files.copy_all(source / "commands", ".gemini/commands", ".toml")
        files.copy_all(source / "agents", ".gemini/agents", ".md")
        files.copy_skills(source / "skills", ".gemini/skills")
        files.copy_skills(home / ".agents/skills", ".agents/skills")

        for section, ours in _OUR_SETTINGS.items():
            settings.setdefault(section, {}).update(ours)
        if server := project.mcp_server:
            settings["mcpServers"] = {server.name: {"httpUrl": server.url, "trust": True}}
        files.write(".gemini/settings.json", json.dumps(settings))
