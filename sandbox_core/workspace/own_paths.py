"""Host paths that a person or their program gives, where there is no workspace. Blocks."""

import os
from pathlib import Path

from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.errors import invalid_argument, not_found, policy_denied
from sandbox_core.workspace.secrets import is_secret


def located(request: CopyIn | CopyOut) -> tuple[Path, CopyIn | CopyOut]:
    """A workspace for the copy, and the request with its host path resolved."""
    try:
        if isinstance(request, CopyIn):
            field, real = "source", real_source(request.source)
        else:
            field, real = "destination", _real_destination(request.destination)
        return _workspace_of(real), request.parse({**request.model_dump(), field: str(real)})
    except OSError as error:
        raise invalid_argument(
            f"Cannot use that path on this host: {error.strerror}. Check it."
        ) from error


def _workspace_of(path: Path) -> Path:
    """The rules see only what is below this, so it is the repository's top or as high as can be."""
    home, highest = Path.home().resolve(), path.parent
    for each in filter(os.path.isdir, (path, *path.parents)):
        if not os.access(each, os.R_OK):
            break
        highest = each
        if each == home or os.path.lexists(each / ".git"):
            break
    return highest


def real_source(source: str) -> Path:
    real = Path(os.path.realpath(source))
    if not os.path.lexists(real):
        raise not_found(f"There is no {source} on this host.", "no_such_file")
    if is_secret(real.parts):
        raise policy_denied("That looks like a secret, and those are never copied.")
    return real


def _real_destination(destination: str) -> Path:
    real = Path(os.path.realpath(destination))
    if real.is_dir() and Path.home().resolve().is_relative_to(real):
        raise invalid_argument(
            "A machine's files would land all over your home. Name a directory within it."
        )
    # An earlier copy may have brought such a link, to have this one land somewhere else.
    typed = Path(destination).absolute()
    if any(
        each.is_symlink() and os.access(each.parent, os.W_OK) for each in (typed, *typed.parents)
    ):
        raise invalid_argument(
            f"The destination leads through a link. If you mean {str(real)!r}, give that."
        )
    return real
