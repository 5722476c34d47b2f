"""The Inspect sandbox, under Inspect's own suite and under real evals."""

import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from sandbox_core import FirecellError
from tests.support.clock import scaled
from tests.support.examples import EXAMPLES
from tests.support.hosted import eventually, serve, set_policy
from tests.support.scripted_model import Call

suite = pytest.importorskip("inspect_ai.util._sandbox.self_check")

from inspect_ai.log import read_eval_log  # noqa: E402
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError  # noqa: E402

from sandbox_core.integrations.inspect_ai import FirecellSandboxEnvironment  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

# The suite makes accounts with this program, which the base image has no need of.
ADDUSER = '#!/bin/bash\n[ "$1" = --help ] || exec useradd --create-home "${@: -1}"\n'
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def waits():
    samples = [Sample("Hello", setup="{setup}") for _ in range(2)]
    return Task(samples, solver=[], sandbox="firecell")
"""


@asynccontextmanager
async def sample(config=None):
    environments = await FirecellSandboxEnvironment.sample_init("test", config, {})
    try:
        yield environments["default"]
    finally:
        await FirecellSandboxEnvironment.sample_cleanup("test", config, environments, False)


@pytest.fixture(scope="module")
async def environment(firecell):
    async with sample() as environment:
        await environment.write_file("/usr/local/bin/adduser", ADDUSER, user="root")
        await environment.exec(["chmod", "755", "/usr/local/bin/adduser"], user="root")
        yield environment


@pytest.mark.parametrize("name", suite.__all__)
async def test_inspects_suite(name, environment):
    await getattr(suite, name)(environment)


async def test_a_user_may_be_a_number_and_shares_the_directory(environment):
    result = await environment.exec(["sh", "-c", "whoami; pwd"], user="0")
    assert result.stdout == "root\n/home/agent\n"
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.exec(["true"], user="4321")


async def test_a_file_configures_a_server_and_its_policy_holds(
    firecell, shared_home, tmp_path, monkeypatch
):
    file = tmp_path / "firecell.toml"
    with serve(shared_home) as served:
        monkeypatch.setenv("FIRECELL_TOKEN", served.tenant("evals").token)
        monkeypatch.setenv("no_proxy", "*")
        set_policy(shared_home, "evals", "allow_root = false\nmax_memory_mib = 256")
        file.write_text(f'url = "{served.url}"\nmemory_mib = 512')
        with pytest.raises(FirecellError, match="max_memory_mib"):
            await FirecellSandboxEnvironment.sample_init("test", str(file), {})
        file.write_text(f'url = "{served.url}"\nmemory_mib = 256\negress = ["@pip"]')
        async with sample(str(file)) as environment:
            info = await environment.machine.info()
            assert (info.memory_mib, list(info.egress)) == (256, ["@pip"])
            assert (await environment.exec(["whoami"])).stdout == "agent\n"
            with pytest.raises(SandboxUserUnsupportedError, match="allow_root"):
                await environment.exec(["whoami"], user="root")
            await environment.machine.destroy()
            with pytest.raises(SandboxUnavailableError):
                await environment.exec(["whoami"])


@contextmanager
def inspect(home, directory, *arguments, **variables):
    """Its command, which can only know of firecell by the entry point."""
    own = {"XDG_DATA_HOME": str(directory), "INSPECT_DISPLAY": "none", "no_proxy": "*"}
    with subprocess.Popen(
        [Path(sys.executable).with_name("inspect"), *arguments],
        cwd=directory,
        env=home.environment | own | variables,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output = process.communicate(timeout=scaled(240))[0]
    assert process.returncode == 0, output
    return output


def test_the_example(firecell, shared_home, scripted, tmp_path):
    (tmp_path / "task.py").write_text((EXAMPLES / "inspect_eval.py").read_text())
    before = len(firecell.machines())
    add_up = Call("bash", {"command": "awk '{sum += $1} END {print sum}' numbers > answer"})
    arguments = "eval", "task.py", "--model", "anthropic/claude-sonnet-5-6"
    with (
        scripted(add_up, "Done.") as (_, variables),
        inspect(shared_home, tmp_path, *arguments, **variables) as process,
    ):
        output_of(process)
    log = read_eval_log(next(tmp_path.glob("logs/*")))
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert log.eval.sandbox.config.memory_mib == 512
    assert len(firecell.machines()) == before


def test_an_interrupted_eval_leaves_no_machine(firecell, shared_home, tmp_path):
    (tmp_path / "task.py").write_text(TASK.format(setup="sleep 600"))
    before = {machine.name for machine in firecell.machines()}

    def made():
        return [machine for machine in firecell.machines() if machine.name not in before]

    with inspect(shared_home, tmp_path, "eval", "task.py", "--model", "none") as process:
        eventually(lambda: len(made()) == 2 or process.poll() is not None, timeout_s=120)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=scaled(120))
    assert made() == []


def test_machines_that_were_kept_can_be_cleaned_up(firecell, shared_home, tmp_path):
    (tmp_path / "task.py").write_text(TASK.format(setup="true"))
    before = {machine.name for machine in firecell.machines()}
    arguments = "eval", "task.py", "--model", "none", "--no-sandbox-cleanup"
    with inspect(shared_home, tmp_path, *arguments) as process:
        output = output_of(process)
    first, second = (each for each in firecell.machines() if each.name not in before)
    assert first.name in output
    with second, inspect(shared_home, tmp_path, "sandbox", "cleanup", "firecell", first.name) as it:
        output_of(it)
        assert {machine.name for machine in firecell.machines()} == before | {second.name}
