"""Whether a machine may reach a host.

Up to three lists must all allow it: the machine's egress, the machine's own ceiling and the
policy's. They are laid over each other for every connection, so a policy that is tightened binds a
machine that asked for more before.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from policies.network.allowlist import Allowlist
from policies.network.hosts import MAIL_PORTS, Pattern, parse_pattern
from policies.network.permissions import NetworkPermissions, allow_command
from policies.network.presets import Presets, Source, granted
from policies.network.route import DeniedError, EgressRoute
from policies.network.tables import Rule
from policies.policy import Policy

_MAX_QUOTED_ENTRIES = 8

_ASKS = ", which asks the user. For good: "


class Access:
    """Hosts come from `parse_host`. `tenant` and `machine` serve only to spell out remedies.

    A machine that a run has made is also held `within` all that the run's own machine may do.
    """

    def __init__(
        self,
        policy: Policy,
        permissions: NetworkPermissions,
        presets: Presets,
        tenant: str,
        machine: str,
        redirects: Presets | None = None,
        within: "Access | None" = None,
    ) -> None:
        self._within = within
        self.policy = policy
        self._permissions = permissions
        self._presets = policy.with_own_presets(granted(presets, policy.upstream.mirror_logins))
        self._redirects = redirects or {}
        self._tenant = tenant
        self._machine = machine
        self._own = Allowlist(permissions.allow)
        self._own_ceiling = None if permissions.ceiling is None else Allowlist(permissions.ceiling)
        self._policy_ceiling = permissions.policy_ceiling(policy)
        self._ceilings = [each for each in (self._own_ceiling, self._policy_ceiling) if each]
        self._rules = [(parse_pattern(rule.host), rule) for rule in policy.egress.rules]
        self._pins = [(parse_pattern(k), parse_pattern(v)) for k, v in policy.upstream.pin.items()]

    def check_name(self, host: str) -> None:
        """Raises DeniedError unless some port of `host` is allowed."""
        ports = [port for each in (self._own, *self._ceilings) for port in each.ports(host)]
        ports += [source.port for _, source in self._sources(host)]
        first, *others = dict.fromkeys(ports or [443])
        for port in others:
            with suppress(DeniedError):
                self.route(host, port)
                return
        self.route(host, first)

    def route(self, host: str, port: int) -> EgressRoute:
        """Raises DeniedError."""
        if self._within is None:
            return self._own_route(host, port)
        try:
            outer = self._within.route(host, port)
        except DeniedError:
            raise DeniedError(
                "beyond the egress of the run that made this machine",
                "Ask the user to allow it for the run.",
            ) from None
        own = self._own_route(host, port)
        entries = own.entries + outer.entries if own.entries and outer.entries else ()
        sources = tuple(each for each in outer.sources if own.entries or each in own.sources)
        return replace(outer, entries=entries, sources=sources)

    def _own_route(self, host: str, port: int) -> EgressRoute:
        found = [self._own.matching(host, port), *(c.covering(host, port) for c in self._ceilings)]
        entries = tuple(entry for entry in found if entry is not None)
        if len(entries) < len(found):
            entries = ()
        sources = tuple(
            source
            for preset, source in self._sources(host)
            if source.port == port
            and (self._own.has_preset(preset) or entries)
            and self._is_on_offer(preset, host, port)
        )
        if not entries and not sources:
            raise self._denial(host, port)
        rules, pin = self._rules_for(host, port), self._pin(host, port)
        credentials = tuple(c for c in self.policy.credentials.values() if c.is_for(host, port))
        return EgressRoute(host, port, entries, sources, rules, pin, credentials)

    def reaches_some_of(self, entry: str) -> bool:
        """Whether a host that `entry` names is allowed. For a wildcard it is an estimate."""
        wanted = parse_pattern(entry)
        own = (each.partition(":")[0] for each in self._permissions.egress(self.policy))
        hosts = [wanted.host, *(host for host in own if wanted.matches_host(host))]
        for host in hosts:
            with suppress(DeniedError):
                self.route(host.replace("*", "any"), wanted.port or 443)
                return True
        return False

    def _sources(self, host: str) -> Iterator[tuple[str, Source]]:
        for preset, sources in (*self._presets.items(), *self._redirects.items()):
            yield from ((preset, source) for source in sources if source.host == host)

    def _is_on_offer(self, preset: str, host: str, port: int) -> bool:
        # A mirror comes with a private address and a token, so the policy must grant the preset.
        own = self._own_ceiling
        return self._policy_ceiling.has_preset(preset) and (
            own is None or own.has_preset(preset) or own.covering(host, port) is not None
        )

    def _rules_for(self, host: str, port: int) -> tuple[Rule, ...]:
        naming = [
            (pattern.specificity, rule)
            for pattern, rule in self._rules
            if (pattern.is_any_host or pattern.matches_host(host)) and pattern.port in (None, port)
        ]
        best = max((specificity for specificity, _ in naming), default=None)
        return tuple(rule for specificity, rule in naming if specificity == best)

    def _pin(self, host: str, port: int) -> tuple[str, int] | None:
        naming = [pair for pair in self._pins if pair[0].matches(host, port)]
        if not naming:
            return None
        _, target = max(naming, key=lambda pair: pair[0].specificity)
        return target.host, target.port or port

    def _denial(self, host: str, port: int) -> DeniedError:
        presets = [preset for preset, source in self._sources(host) if source.port == port]
        named = str(Pattern.of(host, port))
        if not self._policy_ceiling.covers(named) and self._policy_ceiling.covering(host, port):
            named = str(Pattern(host, port))
        # The narrowest entry that would do.
        choices = [*presets, named]
        for entry in choices:
            if all(ceiling.covers(entry) for ceiling in self._ceilings):
                return DeniedError("not in this machine's egress", f"Call {self._adding(entry)}.")
        own = self._own_ceiling
        choices = [entry for entry in choices if own is None or own.covers(entry)]
        if not choices:
            return DeniedError(
                "beyond this machine's egress_ceiling, which is fixed", "Create another machine."
            )
        rule = "beyond egress.allow in the policy"
        if port in MAIL_PORTS:
            rule += ", where only a host's own entry opens a mail port"
        command, call = allow_command(self._tenant, choices[:1]), self._adding(choices[0])
        if self.policy.egress.ask:
            return DeniedError(rule, f"Call {call}{_ASKS}`{command}`.")
        return DeniedError(rule, _by_the_operator(f"`{command}`", call))

    def _adding(self, entry: str) -> str:
        entries = list(dict.fromkeys([*self._permissions.egress(self.policy), entry]))
        allow = json.dumps(entries)
        if len(entries) > _MAX_QUOTED_ENTRIES:
            allow = f'[its present egress, "{entry}"]'
        return f'set_egress(machine="{self._machine}", allow={allow})'


def _by_the_operator(command: str, call: str) -> str:
    return f"Ask the operator to run {command}, then call {call}."


def without_asking(remedy: str) -> str:
    """A denial's remedy, for a caller who has no way to ask the user."""
    call, asks, command = remedy.removeprefix("Call ").partition(_ASKS)
    return _by_the_operator(command.removesuffix("."), call) if asks else remedy
