from sandbox_core.guest.agent.summary import summarize


def test_what_a_package_manager_keeps_takes_one_line_unless_little_changed():
    cache = [f"/home/agent/.npm/_cacache/{n}" for n in range(4)]
    patched = ["/home/agent/app/node_modules/a/index.js", "/home/agent/app/node_modules/b/b.js"]
    own = [f"/home/agent/app/src/{n}" for n in range(4)]
    assert summarize(cache + patched + own, 20) == [
        ("/home/agent/.npm/", 4),
        *((path, 0) for path in patched + own),
    ]
