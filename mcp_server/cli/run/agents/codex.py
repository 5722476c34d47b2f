"""OpenAI's Codex CLI."""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from mcp_server.cli.editing import toml
from mcp_server.cli.image.scripts import AGENT_PROGRAMS
from mcp_server.cli.run.agents.agent import HELP_OPTIONS, Agent, Project, has_option
from mcp_server.cli.run.agents.personal import PersonalFiles, directory_from

_SETTINGS = {
    "model": str,
    "model_provider": str,
    "review_model": str,
    "model_reasoning_effort": str,
    "model_reasoning_summary": str,
    "model_verbosity": str,
    "personality": str,
    "developer_instructions": str,
    "project_doc_fallback_filenames": list,
    "project_doc_max_bytes": int,
    "hide_agent_reasoning": bool,
    "tui.theme": str,
    "tui.animations": bool,
    "tui.status_line": list,
}
_OUR_SETTINGS = {
    "approval_policy": "never",
    "sandbox_mode": "danger-full-access",
    "check_for_update_on_startup": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    # The first two fetch catalogues from hosts that are refused. A background server would outlive
    # the job whose placeholder it holds.
    "features": {"plugins": False, "apps": False, "daemon_auto_start": False},
    # In a terminal, the built-in provider ignores the variable and asks for a sign-in.
    "model_provider": "firecell",
    "model_providers": {
        "firecell": {
            "name": "OpenAI",
            "base_url": "https://api.openai.com/v1",
            "wire_api": "responses",
            "env_key": "CODEX_API_KEY",
        }
    },
}
_BYPASS = "--dangerously-bypass-approvals-and-sandbox"
# It refuses `_BYPASS` beside some of these.
_PERMISSION_OPTIONS = (
    *(_BYPASS, "--yolo", "--full-auto", "--approve-for-me"),
    *("-s", "--sandbox", "-a", "--ask-for-approval"),
)
_TAKE_A_VALUE = (
    *("-c", "--config", "--enable", "--disable", "-i", "--image", "-m", "--model", "-p"),
    *("--profile", "-s", "--sandbox", "-a", "--ask-for-approval", "-C", "--cd", "--add-dir"),
    "--local-provider",
)


class Codex(Agent):
    name = "codex"
    title = "Codex"
    continue_arguments = ("resume", "--last", "--include-non-interactive")

    def argv(self, arguments: Sequence[str]) -> list[str]:
        """An option before a subcommand applies to that too."""
        ours = [] if has_option(arguments, _PERMISSION_OPTIONS) else [_BYPASS]
        return [f"{AGENT_PROGRAMS}/codex", *ours, *arguments]

    def is_headless(self, arguments: Sequence[str]) -> bool:
        if has_option(arguments, ["-V", *HELP_OPTIONS]):
            return True
        words = iter(arguments)
        for word in words:
            if word in _TAKE_A_VALUE:
                next(words, None)
            elif word == "--" or not word.startswith("-"):
                return word in ("exec", "e", "review")
        return False

    def configure(self, files: PersonalFiles, project: Project) -> None:
        source = directory_from("CODEX_HOME", Path.home() / ".codex")
        for name in ("AGENTS.md", "AGENTS.override.md"):
            files.copy(source / name, f".codex/{name}")
        files.copy_all(source / "prompts", ".codex/prompts", ".md")
        files.copy_all(source / "agents", ".codex/agents", ".toml")
        files.copy_skills(source / "skills", ".codex/skills")
        files.copy_skills(Path.home() / ".agents/skills", ".agents/skills")

        settings = files.read_settings(source / "config.toml", toml.load, _SETTINGS)
        if settings.get("model_provider", "openai") != "openai":  # Whose models OpenAI lacks.
            settings = {key: value for key, value in settings.items() if not key.endswith("model")}
        settings |= _OUR_SETTINGS
        settings["projects"] = {project.directory: {"trust_level": "trusted"}}
        if server := project.mcp_server:
            entry = {"url": server.url, "default_tools_approval_mode": "approve"}
            settings["mcp_servers"] = {server.name: entry}
        files.write(".codex/config.toml", tomlkit.dumps(settings))
