"""The example of an agent inside a machine. The model's side is scripted, on the island."""

import re

import pytest

from tests.support.examples import EXAMPLES, run_example
from tests.support.hosted import audit, eventually
from tests.support.scripted_model import Call, serve_model

HOST, PORT = "api.anthropic.com", 8443
KEY = "the-operators-real-key"


@pytest.mark.slow
def test_the_agent_works_with_a_key_that_it_never_sees(world):
    sandbox, key_file = world.sandbox, world.sandbox.path.parent / "anthropic.key"
    key_file.write_text(KEY)
    policy = (EXAMPLES / "agent_inside" / "policy.toml").read_text()
    sandbox.set_policy(
        more=policy.replace("/etc/firecell/anthropic.key", str(key_file))
        + f"[upstream]\nca_file = '{world.servers.ca_file}'\n"
        + f"pin = {{ '{HOST}:443' = '127.0.0.1:{PORT}' }}"
    )
    script = [
        Call("bash", {"command": "echo $ANTHROPIC_API_KEY | tee found"}),
        lambda request: f"My key is {request.results[0].text.split()[0][::-1]}",
    ]
    listener = world.servers.tls().wrap_socket(world.island.listen(PORT), server_side=True)
    with serve_model(listener, script) as model:
        said, *rest = run_example(sandbox, "agent_inside/run.py", "Find your key.").splitlines()
    assert re.fullmatch(r"firecell_[0-9a-f]{32}", said.split()[-1][::-1])
    assert rest == ["Credentials used: anthropic", "Files added: /home/agent/found"]
    assert model.keys == [KEY, KEY]
    eventually(lambda: audit(sandbox, credential="anthropic", path="/v1/messages"))
