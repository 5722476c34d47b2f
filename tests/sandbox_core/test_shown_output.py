import pytest

from policies.output import Capture
from sandbox_core.daemon.handlers.outputs import as_text
from sandbox_core.machines.jobs.outcome import Outcome

SECRET = "a-secret-of-the-operators"


@pytest.mark.parametrize("as_screen", [False, True])
@pytest.mark.parametrize("printed", [f"is {SECRET}\b\b\b   \r\n", f"is {SECRET[:20]}"])
def test_no_part_of_a_secret_is_shown_that_was_redrawn_or_is_half_printed(as_screen, printed):
    outcome = Outcome("running", stdout=Capture(printed.encode(), b"", len(printed)))
    told, untold = (as_text(outcome, as_screen, True, each)[0] for each in ([SECRET], []))
    assert told.startswith("is")
    assert (SECRET[:8] in told, SECRET[:8] in untold) == (False, True)
