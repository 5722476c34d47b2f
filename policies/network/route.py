"""What may pass on one connection that has been allowed."""

from dataclasses import dataclass

from policies.credentials.tables import Credential
from policies.network import paths
from policies.network.hosts import WEB_PORTS, Pattern
from policies.network.presets import Source
from policies.network.reads import BodyCheck
from policies.network.tables import Rule


class DeniedError(Exception):
    """Policy says no to a guest. Of the guest's text, it quotes only a parsed host."""

    def __init__(self, rule: str, remedy: str) -> None:
        super().__init__(f"{rule}. {remedy}")
        self.rule = rule
        self.remedy = remedy


def lacks_login(source: Source) -> DeniedError:
    return DeniedError(
        "this mirror wants a login, and upstream.mirror_logins in the policy does not grant this "
        f"host's for {source.withheld_login}",
        f'Ask the operator to add "{source.withheld_login}" to that key.',
    )


@dataclass(frozen=True)
class RequestSummary:
    """What rules see of an HTTP request."""

    method: str
    path: str
    query: str = ""
    has_body: bool = False
    websocket: bool = False
    # Whether a header asks the server to take it for another method or path.
    overrides: bool = False
    # None for a request that is only being explained.
    tls: bool | None = None
    # Whether it has passed its route's `body_check`.
    body_reads: bool = False


@dataclass(frozen=True)
class EgressRoute:
    host: str
    port: int
    # The entry that allows it in each list. Empty if only a preset does.
    entries: tuple[Pattern, ...]
    sources: tuple[Source, ...]
    rules: tuple[Rule, ...]
    pin: tuple[str, int] | None
    # The credentials whose host this is.
    credentials: tuple[Credential, ...] = ()

    @property
    def _only_by_star(self) -> bool:
        return not self.rules and all(entry.is_any_host for entry in self.entries)

    @property
    def _may_go_unread(self) -> bool:
        return (
            bool(self.entries)
            and not self.credentials
            and all(rule.passthrough for rule in self.rules)
            and not any(source.is_mirror for source in self.sources)
        )

    @property
    def passes_tls_through(self) -> bool:
        return self._may_go_unread and (bool(self.rules) or self._only_by_star)

    @property
    def carries_any_protocol(self) -> bool:
        """On a web port, what is not HTTP may be a way round the check of `Host`."""
        if self.port not in WEB_PORTS or self._only_by_star:
            return self._may_go_unread
        return self.passes_tls_through and all(e.port or e.is_any_host for e in self.entries)

    @property
    def passthrough_remedy(self) -> str:
        """The end of a sentence, with all that it takes for the proxy to read nothing here."""
        wanted = [f"a rule for {self.host} with passthrough = true"]
        if not all(rule.passthrough for rule in self.rules):
            wanted[0] += " in place of its others"
        if self.credentials:
            wanted.append("to take it out of every credential's `hosts`")
        if any(source.is_mirror for source in self.sources):
            wanted.append("to withdraw the preset whose mirror it is")
        text = f"ask the operator for {', and '.join(wanted)}."
        if not self.entries or not all(each.port or each.is_any_host for each in self.entries):
            text += f" Both egress.allow and the machine's egress need {self.host}:{self.port}."
        return text

    def body_check(self, summary: RequestSummary) -> BodyCheck | None:
        """For a request that only a preset could admit, and only after seeing its body."""
        if summary.method != "POST" or self.entries:
            return None
        checks = (source.body_check(summary.path, summary.query) for source in self.sources)
        return next(filter(None, checks), None)

    def admit(self, summary: RequestSummary) -> Source | None:
        """Return the source of a preset that the request reads, if any. Raises DeniedError."""
        rules = [rule for rule in self.rules if _admits(rule, summary)]
        if self.rules and not rules:
            raise DeniedError(
                f"egress.rules for {self.rules[0].host} allow only {_describe(self.rules)}",
                "Keep to those, with no dot segment, override header or body on a read, or ask "
                "the operator.",
            )
        source, target = self._source(summary), f"{summary.path}?{summary.query}"
        if source and source.withheld_login and source.needs_token(target):
            raise lacks_login(source)
        if source is None and not self.entries:
            if not self._sources_by_scheme(summary):
                raise DeniedError(
                    "only a preset allows this host, and by another scheme",
                    f"Use {'http' if summary.tls else 'https'}://.",
                )
            reading = "downloads"
            if self.body_check(summary):
                reading = "queries and downloads, sent with a JSON Content-Type"
            raise DeniedError(
                "only a preset allows this host, and presets are read-only",
                f"Keep to {reading}. For more, add {Pattern.of(self.host, self.port)} itself with "
                "set_egress, which may need the operator.",
            )
        may_upgrade = self._only_by_star or any(r.websocket or r.passthrough for r in rules)
        if summary.websocket and not (self.entries and may_upgrade):
            raise DeniedError(
                "no rule in egress.rules allows WebSocket to this host",
                "Ask the operator for one with websocket = true.",
            )
        return source

    def _source(self, summary: RequestSummary) -> Source | None:
        if summary.overrides or summary.websocket or paths.is_ambiguous(summary.path):
            return None
        body = {"has_body": summary.has_body, "body_reads": summary.body_reads}
        admitting = [
            source
            for source in self._sources_by_scheme(summary)
            if source.admits(summary.method, summary.path, summary.query, **body)
        ]
        return max(admitting, key=lambda source: len(source.path_prefix), default=None)

    def _sources_by_scheme(self, summary: RequestSummary) -> list[Source]:
        """Plain HTTP to a mirror's TLS port would otherwise have its token sent in the clear."""
        return [source for source in self.sources if summary.tls in (None, source.tls)]


def _admits(rule: Rule, summary: RequestSummary) -> bool:
    only_reads = rule.methods is not None and set(rule.methods) <= {"GET", "HEAD", "OPTIONS"}
    if (summary.overrides and rule.is_limited) or (summary.has_body and only_reads):
        return False
    return rule.admits(summary.method, summary.path)


_MAX_DESCRIPTION_CHARS = 300


def _describe(rules: tuple[Rule, ...]) -> str:
    def listed(items: tuple[str, ...] | None, unlimited: str) -> str:
        return unlimited if items is None else " ".join(items) or "nothing"

    text = "; ".join(
        f"{listed(rule.methods, 'any method')} on {listed(rule.paths, 'any path')}"
        for rule in rules
    )
    return text if len(text) <= _MAX_DESCRIPTION_CHARS else f"{text[:_MAX_DESCRIPTION_CHARS]}..."
