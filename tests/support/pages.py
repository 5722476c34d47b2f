from policies.output import Capture, show_streams


def show(capture, *, offset_bytes, budget_chars, finished, secrets=()):
    """A page of stdout, beside a stderr that fills its own half of the budget."""
    stderr = Capture(b" " * budget_chars, b"", budget_chars)
    page, filler = show_streams(
        capture,
        stderr,
        stdout_offset_bytes=offset_bytes,
        stderr_offset_bytes=0,
        finished=finished,
        budget_chars=2 * budget_chars,
        secrets=secrets,
    )
    assert len(filler.text) == budget_chars
    return page
