"""A list of hosts and presets: what a machine may reach, or a ceiling on that."""

import difflib
import functools
from collections.abc import Iterable, Sequence

from policies.names import NAME_RULE, is_name
from policies.network.hosts import BadHostError, Pattern, parse_pattern
from policies.network.presets import is_preset


def parse_entry(text: str) -> str:
    """The one spelling of an entry. Raises BadHostError. Only a policy knows every preset."""
    if not is_preset(name := text.strip().lower()):
        return str(parse_pattern(text))
    if not is_name(name[1:]):
        raise BadHostError("is not a preset", f"After the @, write {NAME_RULE}")
    return name


def check_preset(entry: str, known: Sequence[str]) -> None:
    """Raises BadHostError if it is a preset that is not among those."""
    if is_preset(entry) and entry not in known:
        close = difflib.get_close_matches(entry, known, n=1) or known
        raise BadHostError("is not a preset", f"Use {' or '.join(close)}")


class Allowlist:
    """Takes entries from `parse_entry`. `*` includes every preset."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = tuple(dict.fromkeys(entries))
        self._patterns = _patterns(self.entries)

    def has_preset(self, name: str) -> bool:
        return name in self.entries or "*" in self.entries

    def covers(self, entry: str) -> bool:
        """Whether, as a ceiling, it lets `entry` be chosen."""
        if is_preset(entry):
            return self.has_preset(entry)
        wanted = parse_pattern(entry)
        if wanted.port is None and not wanted.is_any_host:
            return all(self.covering(wanted.host, port) for port in (80, 443))
        return any(pattern.covers(wanted) for pattern in self._patterns)

    def matching(self, host: str, port: int) -> Pattern | None:
        """The most specific entry that allows this."""
        return next((each for each in self._patterns if each.matches(host, port)), None)

    def covering(self, host: str, port: int) -> Pattern | None:
        """As `matching`, for a ceiling."""
        wanted = Pattern(host, port)
        return next((each for each in self._patterns if each.covers(wanted)), None)

    def ports(self, host: str) -> list[int]:
        """Ports on which it allows `host`; not all of them, for `*`."""
        return [each.port or 443 for each in self._patterns if each.matches_host(host)]


@functools.lru_cache(maxsize=256)
def _patterns(entries: tuple[str, ...]) -> tuple[Pattern, ...]:
    patterns = (parse_pattern(entry) for entry in entries if not is_preset(entry))
    return tuple(sorted(patterns, key=lambda pattern: pattern.specificity, reverse=True))
