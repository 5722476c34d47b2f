"""How each coding agent signs in, and so what a saved login may be sent to."""

from typing import Literal, get_args

from policies.credentials.tables import Credential
from policies.network import paths

AgentName = Literal["claude", "codex", "gemini"]
AGENTS: tuple[AgentName, ...] = get_args(AgentName)
Kind = Literal["api_key", "subscription"]

KIND_NAMES: dict[Kind, str] = {"api_key": "API key", "subscription": "subscription token"}


class Login(Credential):
    """The credential of one kind of login. No policy defines it, and only the operator names it."""

    provider: str = "login"
    methods: tuple[str, ...] | None = ("GET", "POST")
    agent: AgentName
    kind: Kind
    # `paths` are for POST, and these for GET. Neither has any that makes or manages keys.
    get_paths: tuple[str, ...]

    @property
    def variable(self) -> str:
        """The only one that is set, since an agent prefers an API key to a subscription."""
        (name,) = self.variables
        return name

    def admits(self, method: str, path: str) -> bool:
        if method != "GET":
            return super().admits(method, path)
        return not paths.is_ambiguous(path) and any(paths.matches(p, path) for p in self.get_paths)


def _claude(kind: Kind, variable: str, header: str) -> Login:
    return Login(
        agent="claude",
        kind=kind,
        env=variable,
        hosts=("api.anthropic.com",),
        headers=(header,),
        paths=("/v1/messages", "/v1/messages/count_tokens"),
        # An organization's own limits on Claude Code go on binding it in a machine.
        get_paths=(
            *("/v1/models", "/v1/models/*"),
            *("/api/claude_code/policy_limits", "/api/claude_code/settings"),
        ),
    )


_GEMINI_CALLS = ("generateContent", "streamGenerateContent", "countTokens", "batchEmbedContents")

LOGINS: dict[tuple[str, Kind], Login] = {
    (login.agent, login.kind): login
    for login in (
        _claude("api_key", "ANTHROPIC_API_KEY", "x-api-key"),
        _claude("subscription", "CLAUDE_CODE_OAUTH_TOKEN", "authorization"),
        Login(
            agent="codex",
            kind="api_key",
            # `codex exec` reads it. The interactive Codex does so only as a provider's `env_key`.
            env="CODEX_API_KEY",
            hosts=("api.openai.com",),
            paths=("/v1/responses", "/v1/responses/compact", "/v1/alpha/search"),
            # The second is its WebSocket, which also needs a rule in the policy.
            get_paths=("/v1/models", "/v1/responses"),
        ),
        Login(
            agent="gemini",
            kind="api_key",
            env="GEMINI_API_KEY",
            hosts=("generativelanguage.googleapis.com",),
            headers=("x-goog-api-key",),
            paths=tuple(f"/v1beta/models/*:{call}" for call in _GEMINI_CALLS),
            get_paths=("/v1beta/models",),
        ),
    )
}


def credential_name(agent: str) -> str:
    return f"login-{agent}"


AGENT_OF_CREDENTIAL = {credential_name(agent): agent for agent in AGENTS}


def hosts_of(agent: str) -> tuple[str, ...]:
    """Those of its model's API, whatever the kind of login. A login opens no egress to them."""
    return LOGINS[agent, "api_key"].hosts


def login_for(agent: str, secret: str) -> Login:
    """A secret's form tells its kind."""
    is_subscription = agent == "claude" and secret.startswith("sk-ant-oat")
    return LOGINS[agent, "subscription" if is_subscription else "api_key"]
