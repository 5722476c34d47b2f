"""What a run makes of the daemon's refusals, and of a policy."""

import time
from unittest.mock import AsyncMock, Mock

import pytest

from mcp_server.cli.operator import Operator
from mcp_server.cli.run import patience
from sandbox_core.api.jobs import ReadJob
from sandbox_core.api.streams import ReadOutput
from sandbox_core.errors import FirecellError, machine_failed

JOB = {"machine": "box", "job": "job-1"}


@pytest.mark.anyio
async def test_a_machine_that_hangs_is_waited_for_until_the_runs_time_is_up(home, monkeypatch):
    hangs = machine_failed("It does not answer.")
    # It is resumed before each later try.
    daemon = AsyncMock(side_effect=[hangs, hangs, "output", hangs, hangs])
    monkeypatch.setattr(Operator, "ask", daemon)
    monkeypatch.setattr(patience, "_RETRY_S", 0)
    home.socket.touch()
    run = Mock()
    run.name = "box"
    patient = patience.PatientOperator(home, "local", run, stop_at=time.time() + 3600)
    late = patience.PatientOperator(home, "local", run, stop_at=0)
    assert await patient.ask(ReadOutput(**JOB)) == "output"
    for operator, request in ((late, ReadOutput(**JOB)), (patient, ReadJob(**JOB))):
        with pytest.raises(FirecellError, match="does not answer"):
            await operator.ask(request)


def test_a_policy_may_have_the_name_of_a_login_but_a_run_does_not_mistake_it_for_one(
    firecell, home, tmp_path
):
    table = 'provider = "static"\nfrom_env = "A"\nenv = "A"\nhosts = ["api.example.com"]\n'
    home.policy("local").write_text(f"[credentials.login-claude]\n{table}")
    (project := tmp_path / "app").mkdir()
    assert "hides your saved login" in firecell("run", "claude", project).err
    assert "firecell login codex" in firecell("run", "codex", project).err
