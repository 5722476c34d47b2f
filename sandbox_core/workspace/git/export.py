"""A `.git` directory that stands alone, for a checkout of any shape. Blocks.

A linked worktree, a submodule and a clone that borrows objects all keep their repository
elsewhere, and a newer git keeps refs in a way that the machine's cannot read. So refs, settings
and the index are written anew from git's own account of them. Only what is named here goes with
them, since hooks and other tools' files in `.git` name the host's paths, or hold its keys.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from sandbox_core.workspace.git.checkout import Checkout, Setting
from sandbox_core.workspace.git.command import Git
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, joined

_COMMON_FILES = ("shallow", "info/exclude", "info/attributes", "logs/refs")
# With these, a merge, rebase or bisection that is under way can be finished in the machine.
_UNDER_WAY = """
    MERGE_HEAD MERGE_AUTOSTASH CHERRY_PICK_HEAD REVERT_HEAD rebase-merge rebase-apply sequencer
"""
_OWN_FILES = f"""
    {_UNDER_WAY} logs/HEAD info/sparse-checkout MERGE_MODE MERGE_MSG SQUASH_MSG REBASE_HEAD
    BISECT_START BISECT_TERMS BISECT_NAMES BISECT_LOG BISECT_EXPECTED_REV
"""
_OBJECT = re.compile(r"objects/([0-9a-f]{2}/[0-9a-f]+|pack/[^/.][^/]*\.(pack|idx|promisor))")
_REACHABLE = ("--all", "--reflog", "--indexed-objects", "--missing=allow-any")
# These describe the host's layout or programs.
_HOSTS_SETTING = re.compile(
    r"core\.(worktree|bare|fsmonitor.*|splitindex|untrackedcache|excludesfile|attributesfile)"
    r"|extensions\.(worktreeconfig|refstorage|relativeworktrees)|(index|include|includeif)\..*"
)
# Wherever they are set. They decide whether a file counts as changed, and whose a commit is.
_FROM_ANY_SCOPE = ("core.autocrlf", "core.eol", "user.name", "user.email")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def export(
    checkout: Checkout, hidden: Collection[Parts], resources: ExitStack
) -> Iterator[tuple[Parts, HostTree]]:
    """Each file's path in `.git`, and the tree that has it there. Raises GitError.

    Git in the machine is told not to look at the `hidden` files, which are not as it expects.
    """

    def tree(path: Path) -> HostTree:
        return resources.enter_context(closing(HostTree(path, ())))

    top = Path(resources.enter_context(TemporaryDirectory(prefix="firecell-")))
    draft, git = top / ".git", Git(top, reads_users_config=False)
    git.ask("init", "--template=", f"--object-format={checkout.object_format}")
    _write_index(git, checkout, hidden)
    _write_refs(draft, checkout.git)
    common = tree(checkout.common_directory)
    # All that it borrows from would bring other projects' files along.
    is_borrowing = common.mode(("objects", "info", "alternates")) != 0
    is_borrowing |= not stat.S_ISDIR(common.mode(("objects",)))
    if is_borrowing:
        _write_pack(git, checkout.git)
    _write(draft / "config", _config(checkout.settings, has_hidden=bool(hidden)))

    made, own = tree(draft), tree(checkout.own_directory)
    # Listed after the refs were read, and sent before them, so that no ref lacks its objects.
    store = made if is_borrowing else common
    objects = [x for x in _files(store, ("objects",)) if _OBJECT.fullmatch(joined(x))]
    # Git does not count as reachable what only an unfinished merge or the like refers to.
    is_under_way = any(own.mode((name,)) for name in _UNDER_WAY.split())
    unwanted = set() if is_under_way else _unreachable(checkout.git, objects)
    yield from ((x, store) for x in objects if x not in unwanted)
    made_names = ("config", "packed-refs", "refs", "index", "HEAD")
    for source, names in ((common, _COMMON_FILES), (own, _OWN_FILES.split()), (made, made_names)):
        yield from ((x, source) for name in names for x in _files(source, tuple(name.split("/"))))


def _files(tree: HostTree, path: Parts) -> Iterator[Parts]:
    mode = tree.mode(path)
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode):
        for name in tree.names(path):
            yield from _files(tree, (*path, name))


def _unreachable(git: Git, objects: list[Parts]) -> set[Parts]:
    """Loose ones that are in no history, such as a secret that was staged by mistake."""
    loose = {"".join(path[1:]).encode(): path for path in objects if path[1] != "pack"}
    if loose:
        # Not `prune --dry-run`, which runs the program that `gc.recentObjectsHook` names.
        with TemporaryFile() as listed:
            git.write(listed, "rev-list", "--objects", "--no-object-names", *_REACHABLE)
            listed.seek(0)
            for line in listed:
                loose.pop(line.strip(), None)
    return set(loose.values())


def _write_index(git: Git, checkout: Checkout, hidden: Collection[Parts]) -> None:
    index = checkout.index
    entries = (f"{x.mode} {x.object_id} {x.stage}\t{joined(x.path)}" for x in index)
    git.ask("update-index", "-z", "--index-info", given=entries)
    # Unlike --assume-unchanged, this also keeps `git stash` and `git reset` away from the file.
    skipped = (x.path for x in index if x.stage == "0" and (x.is_hidden or x.path in hidden))
    git.ask("update-index", "--skip-worktree", "-z", "--stdin", given=map(joined, skipped))


def _write_refs(draft: Path, git: Git) -> None:
    packed = []
    listed = git.ask("for-each-ref", "--format=%(objectname) %(refname) %(symref)")
    for object_id, name, target in (line.split(" ") for line in listed.split("\n")[:-1]):
        if target:
            _write(draft / name, f"ref: {target}\n")
        else:
            packed.append(f"{object_id} {name}\n")
    _write(draft / "packed-refs", "".join(packed))
    branch = git.ask("symbolic-ref", "--quiet", "HEAD", may_be_none=True)
    _write(draft / "HEAD", f"ref: {branch}" if branch else git.ask("rev-parse", "--verify", "HEAD"))


def _write_pack(git: Git, source: Git) -> None:
    path = git.work_tree / ".git/objects/pack/draft.pack"
    with path.open("wb") as pack:
        source.write(
            pack, "pack-objects", "--quiet", "--stdout", "--delta-base-offset", *_REACHABLE
        )
    name = f"pack-{git.ask('index-pack', str(path)).strip()}"
    for file in (path, path.with_suffix(".idx")):
        file.rename(file.with_stem(name))


def _config(settings: list[Setting], has_hidden: bool) -> str:
    kept = [
        (each.key, each.value)
        for each in settings
        if each.scope in ("local", "worktree") or each.key in _FROM_ANY_SCOPE
        if not _HOSTS_SETTING.fullmatch(each.key)
    ]
    if has_hidden and ("core.sparsecheckout", "true") in kept:
        kept.append(("sparse.expectfilesoutsideofpatterns", "true"))  # Or it would look after all.
    lines, last_header = [], ""
    for key, value in [("core.bare", "false"), *kept]:
        section, _, rest = key.partition(".")
        subsection, is_nested, name = rest.rpartition(".")
        header = f'[{section} "{subsection.translate(_ESCAPES)}"]' if is_nested else f"[{section}]"
        if header != last_header:
            lines.append(last_header := header)
        lines.append(f"\t{name}" if value is None else f'\t{name} = "{value.translate(_ESCAPES)}"')
    return "\n".join(lines) + "\n"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(text))
