"""The preset @maven: the repositories and mirrors that the host's Maven uses.

Maven is asked, and its settings files are read too. Without a plugin that it would have to
download, it shows no password, and no mirror but those that the project in hand uses.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import anyio
from anyio import to_thread

from sandbox_core.network.host_settings import managers
from sandbox_core.network.host_settings.managers import PresetSettings, Variables, user_path
from sandbox_core.network.host_settings.urls import SettingError, Url, basic, parse_mirror

_KEY = "maven_repository"
_REMEDY = managers.remedy(_KEY)
_EMPTY_PROJECT = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>firecell</groupId>"
    "<artifactId>firecell</artifactId><version>0</version><packaging>pom</packaging></project>"
)
# What `mvn -X` says of that project.
_SETTINGS_FILE = re.compile(r"Reading (?:global|installation|user) settings from '?(.+?)'?$", re.M)
_LIST = re.compile(r"Repositories \((dependencies|plugins)\) *: \[(.*)\]")
_LISTED = re.compile(r"([^\s,]+) \((\S+), \w+, ([a-z+]+)\)")

_ELEMENTS = {
    "dependencies": ("repositories", "repository"),
    "plugins": ("pluginRepositories", "pluginRepository"),
}
_REFERENCE = re.compile(r"\$\{env\.(\w+)\}")
_ENCRYPTED = re.compile(r"(?<![\\$])\{.+\}")
_CENTRAL = "central"

Fields = Mapping[str, str]


@dataclass(frozen=True)
class _Repository:
    kind: str
    id: str
    url: str
    # Such as releases+snapshots.
    serves: str


@dataclass
class _Files:
    """What the settings files have, by id, with the user's before the installation's."""

    mirrors: dict[str, Fields] = field(default_factory=dict)
    servers: dict[str, Element] = field(default_factory=dict)
    name_repositories: bool = False


async def read_maven(configured: str | None, environment: Variables) -> PresetSettings:
    found, guest = PresetSettings(), Element("settings")
    if configured:
        try:
            url = found.add(parse_mirror(configured))
        except SettingError as error:
            raise managers.bad_config(_KEY, error) from None
        _add(SubElement(guest, "mirrors"), "mirror", id="firecell", mirrorOf=_CENTRAL, url=url)
        found.guest_files["maven.xml"] = ElementTree.tostring(guest, "unicode")
        return found
    repositories, paths = await _ask_maven(environment)
    files = await to_thread.run_sync(_read_files, paths, environment)

    def add(name: str, text: str) -> str | None:
        try:
            return found.add(_with_login(parse_mirror(text), files.servers.get(name)))
        except SettingError as error:
            found.problems.append(f"Maven's {name[:64]!r} {error}. Correct it {_REMEDY}")
            return None

    mirrors = SubElement(guest, "mirrors")
    for name, mirror in files.mirrors.items():
        if address := add(name, mirror["url"]):
            _add(mirrors, "mirror", id=name, mirrorOf=mirror["mirrorOf"], url=address)
    profile = _add(SubElement(guest, "profiles"), "profile", id="firecell")
    _add(guest, "activeProfiles", activeProfile="firecell")
    lists = {kind: SubElement(profile, plural) for kind, (plural, _) in _ELEMENTS.items()}
    for each in repositories:
        if address := add(each.id, each.url):
            element = _add(lists[each.kind], _ELEMENTS[each.kind][1], id=each.id, url=address)
            for versions in ("releases", "snapshots"):
                _add(element, versions, enabled=str(versions in each.serves).lower())
    differs = files.mirrors or files.name_repositories
    found.guest_files["maven.xml"] = ElementTree.tostring(guest, "unicode") if differs else ""
    return found


def variables_used(environment: Variables) -> list[str]:
    """Blocks. Maven's own, and those that the user's settings refer to."""
    text = managers.read_text(user_path("~/.m2/settings.xml", environment))
    return ["JAVA_HOME", "MAVEN_ARGS", "MAVEN_OPTS", *_REFERENCE.findall(text)]


async def _ask_maven(environment: Variables) -> tuple[list[_Repository], list[Path]]:
    """The repositories of a project that names none, and the settings files, the user's first."""
    mvn = await managers.require_tool("mvn", _KEY, environment)
    async with anyio.TemporaryDirectory() as scratch:
        await anyio.Path(scratch, "pom.xml").write_text(_EMPTY_PROJECT)
        # Or else Maven would look for one further up, and run the extensions that it names.
        await anyio.Path(scratch, ".mvn").mkdir()
        command = [mvn, "-B", "-o", "-X", "-f", scratch, f"-Dmaven.repo.local={scratch}"]
        printed = await managers.query([*command, "validate"], environment)
    repositories = [
        _Repository(kind, *listed)
        for kind, text in _LIST.findall(printed or "")
        for listed in _LISTED.findall(text)
    ]
    if not printed or not repositories:
        raise SettingError(f"`mvn validate` fails on this host, or lists nothing. Fix it {_REMEDY}")
    return repositories, [Path(path) for path in reversed(_SETTINGS_FILE.findall(printed))]


def _read_files(paths: Iterable[Path], environment: Variables) -> _Files:
    """Blocks."""
    files = _Files()
    for path in paths:
        try:
            root = ElementTree.fromstring(managers.read_text(path) or "<settings/>")  # noqa: S314 (the user's own)
        except ElementTree.ParseError:
            raise SettingError(f"{path} is not well-formed XML. Correct it.") from None
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
            text = (element.text or "").strip()
            element.text = _REFERENCE.sub(lambda m: environment.get(m[1], m[0]), text)
        files.name_repositories |= root.find("profiles/profile/*/*/url") is not None
        for server in root.iterfind("servers/server"):
            files.servers.setdefault(server.findtext("id", ""), server)
        for mirror in root.iterfind("mirrors/mirror"):
            if mirror.findtext("blocked") != "true":
                fields = {name: mirror.findtext(name, "") for name in ("url", "mirrorOf")}
                files.mirrors.setdefault(mirror.findtext("id", ""), fields)
    return files


def _with_login(url: Url, server: Element | None) -> Url:
    if server is None:
        return url
    user, password = server.findtext("username", ""), server.findtext("password", "")
    headers = server.iterfind("configuration/httpHeaders/property[name='Authorization']")
    header = next((each.findtext("value", "") for each in headers), "")
    if _REFERENCE.search(user + password + header):
        raise SettingError("has a login from a variable that is not set")
    if _ENCRYPTED.search(password):
        raise SettingError("has an encrypted password, where firecell needs ${env.NAME} or text")
    if not re.fullmatch(r"[ -~]*", header):
        raise SettingError("has a header that is not one line of ASCII")
    login = header or (password and basic(user.encode(), password.encode()))
    return replace(url, authorization=login or url.authorization)


def _add(parent: Element, tag: str, **texts: str) -> Element:
    element = SubElement(parent, tag)
    for name, text in texts.items():
        SubElement(element, name).text = text
    return element
