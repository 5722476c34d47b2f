"""`firecell machine exec`."""

import sys
from collections.abc import Iterator

from mcp_server.cli.machine.operator import Operator, tell, tell_notes
from sandbox_core.api.jobs import Effects, Exec, JobResult, ReadJob, SendToJob

# The most that a job may have. A person who tires of waiting presses Ctrl-C.
_TIMEOUT_S = 86400
# As with ssh, for a command that has no exit code of its own.
_NO_EXIT_CODE = 255


def run_command(operator: Operator, machine: str, command: str, user: str) -> int:
    arguments = {"machine": machine, "command": command, "user": user, "timeout_s": _TIMEOUT_S}
    result = operator.call(Exec.parse(arguments))
    try:
        while result.status == "running":
            result = operator.call(ReadJob.parse({"machine": machine, "job": result.job}))
    except KeyboardInterrupt:
        # The daemon kills a job whose exec is given up, but not one that is only being read.
        operator.call(SendToJob(machine=machine, job=result.job, signal="KILL"))
        raise
    return show_result(result)


def show_result(result: JobResult) -> int:
    """Returns the code to exit with."""
    print(result.stdout, end="", flush=True)
    remarks = [*_output_remarks(result), *_network_remarks(result.effects)]
    unended = (remarks or result.notes) and result.stderr and not result.stderr.endswith("\n")
    print(result.stderr, end="\n" if unended else "", file=sys.stderr, flush=True)
    for remark in remarks:
        tell(remark)
    tell_notes(result)
    code = result.exit_code
    # The system keeps only the low byte, which would make a success of 256.
    if code is None or not 0 <= code <= 255 or (code == 0 and result.status != "exited"):
        return _NO_EXIT_CODE
    return code


def _output_remarks(result: JobResult) -> Iterator[str]:
    for name, gap in (("stdout", result.stdout_gap), ("stderr", result.stderr_gap)):
        if gap is not None:
            yield (
                f"{name} was cut by {gap.size_bytes} bytes. For all of it, send it to a file in "
                "the machine and read that in parts."
            )
    if result.status != "exited":
        yield f"The command did not run to its end. Its status is {result.status}."


def _network_remarks(effects: Effects) -> Iterator[str]:
    for denial in effects.denials:
        yield f"denied for {denial.host}: {denial.rule}. {denial.remedy}"
    explained = {denial.host for denial in effects.denials}
    others = [host for host in effects.hosts_denied if host not in explained]
    if effects.more_hosts_denied:
        others.append(f"{effects.more_hosts_denied} more")
    if others:
        yield f"also denied: {', '.join(others)}"
    if any("set_egress" in denial.remedy for denial in effects.denials):
        yield "On the command line, set_egress is `firecell machine egress`."
    for failure in effects.hosts_failed:
        yield f"allowed, but failed: {failure}"
