"""The machine's side: its own git packs the work. All that comes back from here is hostile."""

import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from secrets import token_hex

from anyio import to_thread

from sandbox_core.errors import FirecellError, invalid_argument, limit_reached, not_ready
from sandbox_core.workspace.compare.records import BaseRecords
from sandbox_core.workspace.copy_out.scan import find_source
from sandbox_core.workspace.guest_tree import GuestTree, bad_answer
from sandbox_core.workspace.limits import MAX_ENTRIES
from sandbox_core.workspace.paths import Parts, below, can_name, joined
from sandbox_core.workspace.streaming import Chunks, first_piece, whole_file
from sandbox_core.workspace.summary import CopySummary, Reason

MAX_PACK_BYTES = 1024**3
UNCOMMITTED = "Add what was not committed in the machine"
_MAX_LIST_BYTES = 16 * 1024 * 1024
_TIMEOUT_S = 600
_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Nobody means to commit these, and many people ignore them only in their own settings.
_ROUTINE = ("__pycache__/", "node_modules/", ".venv/", ".pytest_cache/", ".mypy_cache/")

# It leaves the repository as it is, since the new objects and the index go to $out. Its input is
# the commits that the receiver has. With none, those are taken to be the remotes' own.
_SCRIPT = r"""
set -euo pipefail
command -v git >/dev/null || exit 64
[ -e .git ] && objects=$(git rev-parse --path-format=absolute --git-path objects) || exit 65
[ -z "$(git ls-files --unmerged)" ] || exit 66
mkdir -m 700 "$out" "$out/objects"
known=$(git cat-file --batch-check='%(objecttype) ^%(objectname)' | sed -n 's/^commit //p')
[ -z "$by_remotes" ] || known=$(git for-each-ref --format='^%(objectname)' refs/remotes)
index=$(git rev-parse --git-path index)
[ ! -e "$index" ] || cp -p "$index" "$out/index"
own_ignore=$(git config --path core.excludesFile) || own_ignore=~/.config/git/ignore
{ cat "$own_ignore" 2>/dev/null || :; printf '\n%s' "$ignore"; } >"$out/ignore"
git() { command git -c core.excludesFile="$out/ignore" -c core.splitIndex=false "$@"; }
only() { LC_ALL=C sed -zn "s/$1//p"; }

# A commit can have no more of another repository than an id.
git ls-files -z --others --exclude-standard | only '\/$' >"$out/nested"
{ printf '.\0'; sed -z 's/^/:(exclude,literal)/' "$out/nested"; } >"$out/wanted"
git ls-files -z --stage | only '^160000 [^\t]*\t' | while IFS= read -rd '' path; do
  if [ -e "$path/.git" ]; then
    found=$(cd -- "$path"; git status --porcelain; git log -1 HEAD --not --remotes) || found=failed
  else
    found=$(ls -A -- "$path" 2>/dev/null) || :
  fi
  [ -z "$found" ] || printf '%s\0' "$path"
done >>"$out/nested"
# The tag is S for skip-worktree, and in lower case for assume-unchanged.
git ls-files -z -v | only '^[Sa-z] ' | tee "$out/hidden" | while IFS= read -rd '' path; do
  [ ! -f "$path" ] || printf '%s\0' "$path"
done >"$out/present"
(
  export GIT_INDEX_FILE=$out/index
  export GIT_OBJECT_DIRECTORY=$out/objects GIT_ALTERNATE_OBJECT_DIRECTORIES=$objects
  git add --all --sparse --pathspec-file-nul --pathspec-from-file="$out/wanted"
  head=$(git rev-parse --quiet --verify HEAD) || head=
  tree=$(git write-tree) tip=$head
  if [ -z "$head" ] || [ "$tree" != "$(git rev-parse "$head^{tree}")" ]; then
    tip=$(git commit-tree ${head:+-p $head} -m "$message" "$tree")
  fi
  printf '%s\0' "$tip" $head >"$out/tips"
  revisions() { printf '%s\n' "$tip" $known; }
  revisions | git rev-list --objects --stdin >"$out/new"
  # The receiver's check of a tree reads these two files, whether or not they have changed.
  empty=$(git hash-object -t tree /dev/null)
  cut -d' ' -f1 "$out/new" | git cat-file --batch-check="%(objecttype) $empty %(objectname)" |
    sed -n 's/^tree //p' | git diff-tree --stdin |
    sed -En 's/^:0+ 100... 0+ (\w+) A\t\.git(attributes|modules)$/\1/Ip' |
    cat "$out/new" - | git pack-objects --quiet --stdout --delta-base-offset >"$out/pack"
  [ -n "$by_remotes" ] || exit 0
  revisions | git rev-list --stdin --boundary | sed -n 's/^-//p' | tr '\n' '\0' >"$out/needs"
  revisions | git log --stdin -z --format='%h %s' >"$out/commits"
  revisions | git rev-list --stdin |
    git diff-tree --stdin --root --no-commit-id -r -c -z --no-renames --name-only >"$out/paths"
)
"""
_REFUSALS = {
    64: not_ready("The machine has no git. Install it there, or copy out without `branch`."),
    65: invalid_argument(
        "With `branch`, `source` must be the top of a git checkout that this `user` owns. Give "
        "that directory, or copy out with `changed_only` instead."
    ),
    66: not_ready("The checkout has unresolved conflicts. Resolve them or abort, and copy again."),
}


@dataclass(frozen=True)
class Packed:
    guest: GuestTree
    source: str
    _directory: str

    async def fields(self, name: str) -> list[str]:
        async with await self._open(name, _MAX_LIST_BYTES) as chunks:
            return os.fsdecode(b"".join([chunk async for chunk in chunks])).split("\0")[:-1]

    async def object_ids(self, name: str) -> list[str]:
        found = await self.fields(name)
        if len(found) > MAX_ENTRIES or not all(map(_OBJECT_ID.fullmatch, found)):
            raise bad_answer("something other than a commit's id")
        return found

    async def tips(self) -> tuple[str, str | None]:
        """A commit with all its files, and its HEAD unless that is unborn."""
        match await self.object_ids("tips"):
            case [tip]:
                return tip, None
            case [tip, head]:
                return tip, head
        raise bad_answer("no commit")

    async def pack(self) -> aclosing[Chunks]:
        return await self._open("pack", MAX_PACK_BYTES)

    async def size_bytes(self) -> int:
        entry = (await self.guest.status(f"{self._directory}/pack")).entry
        return entry.size_bytes if entry else 0

    async def _open(self, name: str, max_bytes: int) -> aclosing[Chunks]:
        path = f"{self._directory}/{name}"
        first = await first_piece(self.guest, path)
        if first.problem is not None:
            raise bad_answer("a file that cannot be read")
        if first.size_bytes > max_bytes:
            raise too_much(f"The work is over {max_bytes} bytes")
        return aclosing(whole_file(self.guest, path, first))

    async def paths(self, name: str) -> list[Parts]:
        found = await self.fields(name)
        if len(found) > MAX_ENTRIES:
            raise too_much(f"The work is in over {MAX_ENTRIES} files")
        return await to_thread.run_sync(lambda: list(map(split, found)))

    async def list_left_out(self, bases: BaseRecords, summary: CopySummary) -> None:
        """The changes that the machine's git does not see, and so are in no commit."""
        nested, present = await self.paths("nested"), await self.paths("present")
        hidden = await self.fields("hidden")

        def as_copied_in() -> dict[Parts, str | None]:
            for path in nested:
                summary.skip(path, Reason.NESTED, is_directory=True)
            names = set(hidden)
            paths = {*present, *(each for each in bases.project_files() if joined(each) in names)}
            found = {
                x: bases.of(x).copied_in for x in sorted(paths) if can_name(below(self.source, x))
            }
            return {path: was for path, was in found.items() if not (was or "").startswith("l")}

        before = await to_thread.run_sync(as_copied_in)
        is_executable = {path: (was or "").startswith("x") for path, was in before.items()}
        async for path, now in self.guest.fingerprints(self.source, is_executable):
            if now != before[path]:
                summary.skip(path, Reason.UNSEEN)


def split(path: str) -> Parts:
    return tuple(path.split("/"))


def too_much(what: str) -> FirecellError:
    return limit_reached(
        f"{what}, so nothing was copied. Leave large files out of the commits, and name "
        "uncommitted ones in `exclude`."
    )


@asynccontextmanager
async def packed(
    guest: GuestTree, source: str, exclude: Iterable[str], known: Iterable[str] | None
) -> AsyncIterator[Packed]:
    """`known` are the commits that the receiver has, if it can say."""
    source, entry = await find_source(guest, source)
    if entry.kind != "directory":
        raise _refusal(65)
    directory = f"/tmp/.firecell-{token_hex(8)}"  # noqa: S108 (the guest's)
    variables = {
        "out": directory,
        "ignore": "\n".join((*_ROUTINE, *exclude)),
        "message": UNCOMMITTED,
        "by_remotes": "yes" if known is None else "",
    }
    try:
        stdin = "".join(f"{each}\n" for each in known or ())
        code = await guest.run(_SCRIPT, source, variables, stdin, _TIMEOUT_S)
        if code != 0:
            raise _refusal(code)
        yield Packed(guest, source, directory)
    finally:
        await guest.remove_directory(directory)


def _refusal(code: int | None) -> FirecellError:
    found = _REFUSALS.get(code or 0) or not_ready(
        "git failed in the machine, so nothing was copied. Run `git add --all --dry-run` and "
        "`git fsck` there to see why, and see that its disk has room."
    )
    return FirecellError(found.code, found.message)
