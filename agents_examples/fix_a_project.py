"""Copy a git checkout in, rename a function until its tests pass, and bring back a branch."""

import subprocess
import tempfile
from pathlib import Path

from sandbox_core import Firecell

FILES = {
    "prices.py": "def totl(prices):\n    return sum(prices)\n",
    "test_prices.py": "from prices import total\n\nassert total([1, 2]) == 3\n",
    ".gitignore": ".env\n__pycache__\n",
    ".env": "API_KEY=this-never-leaves-the-host\n",
}


def git(project: str, *arguments: str) -> str:
    identity = ("-c", "user.name=Example", "-c", "user.email=dev@example.com")
    return subprocess.check_output(["git", "-C", project, *identity, *arguments], text=True)


def make_project(project: str) -> None:
    for name, text in FILES.items():
        Path(project, name).write_text(text, encoding="utf-8")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add prices"]):
        git(project, *arguments)


def main(project: str) -> None:
    firecell = Firecell()
    with firecell.create(env={"PYTHONDONTWRITEBYTECODE": "1"}, labels={"task": "fix"}) as machine:
        machine.copy_in(project, "app")
        print("Copied", *(each.name for each in machine.list("app") if each.kind == "file"))
        try:
            machine.read("app/.env")
        except FileNotFoundError:
            print("The secret stayed here")

        print("Tests pass:", machine.run(["python3", "test_prices.py"], cwd="app").ok)
        machine.edit("app/prices.py", "totl", "total")
        print("Tests pass:", machine.run(["python3", "test_prices.py"], cwd="app").ok)

        machine.copy_out("app", project, branch="fix/total")
    print(git(project, "show", "fix/total:prices.py").splitlines()[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        make_project(directory)
        main(directory)
