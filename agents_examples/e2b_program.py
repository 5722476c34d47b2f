"""A program that knows only E2B's SDK: it prepares a sandbox, and tries three fixes in forks.

Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY, as docs/e2b.md shows.
"""

from contextlib import ExitStack

from e2b import CommandExitException, Sandbox

CHECK = "from total import total\nassert total([1, 2, 3]) == 6 and total([]) == 0\n"
FIXES = ("max(numbers)", "sum(numbers[1:])", "sum(numbers)")


def passes(sandbox: Sandbox, fix: str) -> bool:
    sandbox.files.write("total.py", f"def total(numbers):\n    return {fix}\n")
    try:
        sandbox.commands.run("python3 check.py")
    except CommandExitException:
        return False
    return True


def main() -> None:
    with ExitStack() as sandboxes:
        original = sandboxes.enter_context(Sandbox.create(allow_internet_access=False))
        original.files.write("check.py", CHECK)
        for fix, fork in zip(FIXES, original.fork(count=len(FIXES)), strict=True):
            if isinstance(fork, Exception):
                raise fork
            sandboxes.enter_context(fork)
            print(f"{fix}: {'passes' if passes(fork, fix) else 'fails'}")
        print("The original has:", original.commands.run("ls").stdout.strip())


if __name__ == "__main__":
    main()
