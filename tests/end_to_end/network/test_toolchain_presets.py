"""Debian's Cargo, Go and Maven in a guest, on this host's own registries and the default policy."""

import pytest

from tests.support.homes import open_home
from tests.support.mcp import connect

pytestmark = [pytest.mark.anyio, pytest.mark.soak]

LONG = {"wait_s": 600, "timeout_s": 600}
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId>"
    "<version>1</version></project>"
)
FETCHES = {
    "@cargo": ("cargo", "cargo init -q --vcs none --name a && cargo add itoa@1 && cargo fetch"),
    "@go": ("golang-go", "go mod init a && go get github.com/google/uuid@v1.6.0"),
    "@maven": ("maven", f"echo '{POM}' >pom.xml && mvn -B -q clean"),
}


@pytest.mark.parametrize("preset", FETCHES)
async def test_a_tool_fetches_with_its_one_preset_and_not_without(preset):
    package, fetch = FETCHES[preset]
    fetch = f"cd $(mktemp -d) && {fetch}"
    with open_home() as sandbox:
        sandbox.configure(mirror=None)
        async with connect(sandbox) as tools:
            machine = await tools.create(egress=["@apt"])
            install = f"apt-get update && apt-get install -y --no-install-recommends {package}"
            await machine.run(install, user="root", **LONG)
            refused = await machine.exec(fetch, **LONG)
            assert refused["exit_code"] != 0
            assert f'"{preset}"]' in refused["effects"]["denials"][0]["remedy"]

            await machine.call("set_egress", allow=[preset])
            # Maven remembers a failure for a day.
            result = await machine.exec(f"rm -rf ~/.m2 && {fetch}", **LONG)
            assert (result["exit_code"], result["effects"].get("denials")) == (0, None), result
