"""The real Claude Code, Codex and Gemini CLI inside machines, through `firecell run`.

Each is installed from this host's npm registry. It then runs on an island, where the scripted model
answers as its vendor's API. So this says nothing of what a real model or account would do.
"""

import json
import os
import secrets
import shlex
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from mcp_server.cli.image.agents import PACKAGES, AgentImage
from mcp_server.cli.operator import Operator
from policies.logins import hosts_of
from sandbox_core.home import cache_directory
from tests.end_to_end.network.test_credentials import files_with
from tests.support.clock import scaled
from tests.support.homes import open_home
from tests.support.hosted import audit, eventually
from tests.support.projects import Project
from tests.support.scripted_model import GEMINI_MODEL, LAST_WORD, Call, serve_model
from tests.support.world import open_world

pytestmark = [pytest.mark.slow, pytest.mark.timeout(scaled(600))]

VERSIONS = json.loads((Path(__file__).parent / "http/node/package.json").read_text())
# A directory in which the images stay from one session to the next, for whoever works on these.
KEPT_IMAGES = os.environ.get("FIRECELL_TEST_AGENT_IMAGES")
TASK = "Fix the bug in add.py"
INSTRUCTION = "Always answer in iambic pentameter."
FIX = "sed -i 's/a - b/a + b/' add.py && python3 -B -c 'import add; print(add.add(20, 22))'"


@dataclass(frozen=True)
class Agent:
    name: str
    key_prefix: str
    model: str
    files: dict
    headless: tuple
    shell_tool: tuple
    # What its screen shows once it waits for a task with its permission prompts off.
    prompt: str

    def shell(self, command):
        tool, parameter = self.shell_tool
        return Call(tool, {parameter: command})


CLAUDE = Agent(
    "claude",
    "sk-ant-api03-",
    "claude-chosen",
    {".claude/CLAUDE.md": INSTRUCTION, ".claude/settings.json": '{"model": "claude-chosen"}'},
    ("-p", TASK),
    ("Bash", "command"),
    "bypass permissions on",
)
CODEX = Agent(
    "codex",
    "sk-proj-",
    "gpt-chosen",
    {".codex/AGENTS.md": INSTRUCTION, ".codex/config.toml": 'model = "gpt-chosen"'},
    ("exec", TASK),
    ("exec_command", "cmd"),
    "? for shortcuts",
)
GEMINI = Agent(
    "gemini",
    "AIza",
    None,  # It is in the path, and the scripted model knows no other.
    {
        ".gemini/GEMINI.md": INSTRUCTION,
        ".gemini/settings.json": json.dumps({"model": {"name": GEMINI_MODEL}}),
    },
    ("-p", TASK),
    ("run_shell_command", "command"),
    "Type your message",
)


def image_of(sandbox, name):
    return AgentImage(Operator(sandbox.home, "local"), name, "base")


def install(name, directory):
    """In a home that is not on the island. A run that needs the image meanwhile only waits."""
    version = VERSIONS["dependencies"][PACKAGES[name]]
    with open_home() as builder:
        builder.configure(mirror=None)
        command = [*builder.command, "image", "agent", name, "--version", version]
        with subprocess.Popen(
            command, env=builder.environment, stderr=subprocess.PIPE, text=True
        ) as process:
            assert "Installing" in process.stderr.readline()
            image_of(builder, name).ensure()
            output = process.stderr.read()
        assert (process.returncode, version in output) == (0, True), output
        assert len(audit(builder, operation="create_service")) == 1
        for path in builder.home.images("local").glob(f"{name}-*"):
            os.link(path, directory / path.name)


class Bench:
    """A user with a project, on the island."""

    def __init__(self, world, directory):
        self.world, self.sandbox = world, world.sandbox
        self._user = directory / "user"
        self.project = Project(None, directory / "app")
        self.project.write({"add.py": "def add(a, b):\n    return a - b\n"})
        self.project.on_host("git init -qb main && git add . && git commit -qm Begin")

    def log_in(self, agent, key_prefix=None):
        images = self.sandbox.home.images("local")
        images.mkdir(parents=True, exist_ok=True)
        source = Path(KEPT_IMAGES or images)
        if not any(source.glob(f"{agent.name}-*")):
            install(agent.name, source)
        for path in source.glob(f"{agent.name}-*"):
            if not (images / path.name).exists():
                os.link(path, images / path.name)

        Project(None, self._user).write(agent.files)
        self.sandbox.environment |= {
            "HOME": str(self._user),
            "FIRECELL_CACHE": str(cache_directory()),
            "CLAUDE_CONFIG_DIR": str(self._user / ".claude"),
            "CODEX_HOME": str(self._user / ".codex"),
            "GEMINI_CLI_HOME": str(self._user),
        }
        key = (key_prefix or agent.key_prefix) + secrets.token_hex(24)
        self.sandbox.cli("login", agent.name, input=key)
        return key

    def model(self, agent, *script):
        """Its API is all that the policy allows."""
        listener = self.world.island.listen(0)
        (host,) = hosts_of(agent.name)
        self.sandbox.set_policy(
            "allow_root = false",
            f"[egress]\nallow = ['{host}']\n[upstream]\nca_file = '{self.world.servers.ca_file}'\n"
            f"pin = {{ '{host}:443' = '127.0.0.1:{listener.getsockname()[1]}' }}",
        )
        return serve_model(self.world.servers.tls().wrap_socket(listener, server_side=True), script)

    def words(self, agent, name, *rest):
        return ["run", agent.name, str(self.project.path), "--name", name, *rest]

    def assert_fixed(self, name):
        assert "a + b" in self.project.on_host(f"git show firecell/{name}:add.py")
        assert self.project.on_host(f"git diff --name-only main firecell/{name}") == "add.py\n"
        assert "a - b" in self.project.read("add.py")

    @contextmanager
    def terminal(self, words):
        """Yields a function that gives commands to the tmux in which `firecell` runs."""
        tmux = ["tmux", "-S", self._user / "tmux", "-f", os.devnull]

        def command(*arguments):
            return subprocess.check_output(
                [*tmux, *arguments], env=self.sandbox.environment, text=True
            )

        script = shlex.join(map(str, [*self.sandbox.command, *words])) + "; echo exit $?; sleep 600"
        command("new-session", "-d", "-x", "120", "-y", "50", "bash", "-c", script)
        try:
            yield command
        finally:
            print(command("capture-pane", "-p"))
            command("kill-server")


@pytest.fixture(scope="module")
def world():
    with open_world() as world:
        yield world


@pytest.fixture
def bench(world, tmp_path):
    return Bench(world, tmp_path)


@pytest.mark.parametrize(
    ("agent", "key_prefix", "scheme"),
    [
        pytest.param(CLAUDE, None, "", id="claude"),
        pytest.param(CLAUDE, "sk-ant-oat01-", "Bearer ", id="claude-subscription"),
        pytest.param(CODEX, None, "Bearer ", id="codex"),
        pytest.param(GEMINI, None, "", id="gemini"),
    ],
)
def test_it_fixes_a_bug_with_a_key_that_stays_on_the_host(bench, agent, key_prefix, scheme):
    key, sandbox, name = bench.log_in(agent, key_prefix), bench.sandbox, "fix"
    home = sandbox.home
    # It is made in the guest and is in no file there, so only saved memory can have it.
    marker = secrets.token_hex(16)

    def save_it_at_work(_):
        sandbox.cli("machine", "checkpoint", name, "working")
        return LAST_WORD

    hold_marker = f"m=$(echo {marker[::-1]} | rev) setsid sleep 600 <&- >&- 2>&- &\n"
    with bench.model(agent, agent.shell(hold_marker + FIX), save_it_at_work) as model:
        done = sandbox.cli(*bench.words(agent, name, "--keep", "--", *agent.headless), input="")
    try:
        assert done.stdout.split() == [LAST_WORD]
        bench.assert_fixed(name)
        last = model.requests[-1]
        assert "42" in last.results[0].text.split()
        assert TASK in last.prompt
        assert INSTRUCTION in last.prompt
        assert last.body.get("model") == agent.model
        assert set(model.keys) == {scheme + key}
        assert "Hosts refused: none" in done.stderr
        assert f"Credentials used: login-{agent.name}" in done.stderr

        assert files_with(marker, home.bundles)
        assert files_with(key, home.path) == {home.logins("local") / agent.name}
        assert key not in done.stdout + done.stderr
    finally:
        sandbox.cli("runs", "remove", name, "--yes")


@pytest.mark.soak
@pytest.mark.parametrize("agent", [CLAUDE], ids=lambda agent: agent.name)
def test_a_person_takes_over_its_conversation_and_meets_no_dialogue(bench, agent):
    bench.log_in(agent)
    name, asked, taken_over = f"over-{agent.name}", threading.Event(), threading.Event()

    def think_for_ever(_):
        asked.set()
        taken_over.wait(scaled(120))
        return LAST_WORD

    with bench.model(agent, agent.shell(FIX), think_for_ever) as model:
        flags = ("--detach", "--delegate", "--", *agent.headless)
        bench.sandbox.cli(*bench.words(agent, name, *flags), stdin=subprocess.DEVNULL)
        assert asked.wait(scaled(90))
        with bench.terminal(bench.words(agent, name, "--take-over")) as tmux:

            def wait_for(*texts):
                eventually(lambda: all(x in tmux("capture-pane", "-p") for x in texts), 60)

            try:
                wait_for(TASK, agent.prompt)
            finally:
                taken_over.set()
            tmux("send-keys", "-l", "/quit")
            wait_for("/quit")
            # Each takes an Enter that follows typing at once for a part of a paste.
            eventually(lambda: tmux("send-keys", "Enter") or "exit 0" in tmux("capture-pane", "-p"))
            wait_for("Hosts refused: none")
    bench.assert_fixed(name)
    assert "create_isolated_machine" in json.dumps(model.requests[-1].body)


def test_a_new_parent_needs_the_pinned_version_again_and_a_policy_that_allows_it(bench):
    bench.log_in(CLAUDE)
    recipe = bench.sandbox.home.images("local") / f"{image_of(bench.sandbox, 'claude').name}.json"
    current = json.loads(recipe.read_text())
    recipe.rename(aside := recipe.with_suffix(".aside"))
    recipe.write_text(json.dumps(current | {"parent": "an older base"}))
    try:
        with bench.model(CLAUDE):
            done = bench.sandbox.cli(*bench.words(CLAUDE, "stale"), input="", check=False)
    finally:
        aside.replace(recipe)
    assert done.returncode != 0
    assert f"Installing {PACKAGES['claude']}@{current['version']} " in done.stderr
    assert "must have `allow_root = true` in [limits] and `@npm`" in done.stderr
