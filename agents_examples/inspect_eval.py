"""An Inspect eval in which each sample has a machine, and is scored on a file that is left there.

ANTHROPIC_API_KEY=... inspect eval inspect_eval.py --model anthropic/claude-sonnet-5-6
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from sandbox_core.integrations.inspect_ai import FirecellConfig


@scorer(metrics=[accuracy()])
def answer_file() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        try:
            answer = (await sandbox().read_file("answer")).strip()
        except FileNotFoundError:
            answer = ""
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


@task
def add_up() -> Task:
    sample = Sample(
        input="Write the sum of the lines of the file `numbers` into the file `answer`.",
        files={"numbers": "20\n22\n"},
        target="42",
    )
    return Task(
        dataset=[sample],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=answer_file(),
        sandbox=SandboxEnvironmentSpec("firecell", FirecellConfig(memory_mib=512)),
    )
