"""The console in headless Chromium. FIRECELL_TEST_SCREENSHOTS names a directory for pictures."""

import os
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mcp_server.cli.operator import Operator
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateService
from sandbox_core.api.reports import OPERATORS_TOOLS, VIEWERS_TOOLS
from sandbox_core.api.runs import CreateRun
from tests.support.clock import scaled
from tests.support.engines import ABLE
from tests.support.homes import FIRECELL
from tests.support.hosted import SMALL, eventually, new_token, serve
from tests.support.world import API, DOCS, open_world

pytestmark = pytest.mark.slow

IMAGE = "<img src=x onerror=alert(1)>"
FILES = [IMAGE, "<svg onload=alert(2)>", "\"><iframe srcdoc='<script>alert(3)'>&amp;"]
COMMAND = f"touch {shlex.join(FILES)} # </pre></li><script>alert(4)</script><b>bold</b>"
TABS = ["Timeline", "Changes", "Checkpoints"]
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("`scripts/test --all` installs Chromium")
    with api.sync_playwright() as playwright:
        arguments = [
            *QUIET,
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page = context.new_page()
        page.set_default_timeout(scaled(20) * 1000)
        page.alarms, page.requested = [], []
        page.on("dialog", lambda dialog: (page.alarms.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: page.alarms.append(str(error)))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        assert page.alarms == []


def photograph(page, name):
    if directory := os.environ.get("FIRECELL_TEST_SCREENSHOTS"):
        if name != "phone":
            page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=f"{directory}/{name}.png", full_page=name != "phone")


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def visit(page, served, token, machine=""):
    page.goto(f"{served.url}/#{machine}")
    sign_in(page, token)
    page.locator("#timeline time").first.wait_for()


def press(page, name, *, confirm=False):
    page.locator("main").get_by_role("button", name=name, exact=True).click()
    if confirm:
        page.get_by_role("dialog").get_by_role("button", name=name).click()


def start(client, machine, command, **options):
    return client.ok("POST", f"{machine}/exec", command=command, wait_s=0, **options)["job"]


def test_a_tenant_watches_suspends_and_destroys_its_own_machines(page, served, acme, globex):
    machine = acme.create("parent")
    globex.create("not-yours")
    acme.run(machine, COMMAND)
    acme.run(machine, "true \u202e \x1b[2K hidden")
    acme.ok("POST", f"{machine}/exec", command="exec 3<>/dev/tcp/denied.example.com/80")
    acme.ok("POST", f"{machine}/forks", name="child")
    acme.ok("POST", "/v1/machines/child/forks", name="grandchild")

    assert page.goto(served.url).status == 401
    sign_in(page, "wrong")
    page.get_by_role("alert").get_by_text("The token is wrong").wait_for()
    photograph(page, "sign-in")
    sign_in(page, acme.token)
    page.locator("#timeline").get_by_text("fork_before_risky_op").wait_for()
    photograph(page, "hostile")
    assert page.locator("#machines strong").all_inner_texts() == ["parent", "child", "grandchild"]
    assert page.locator("#machines li li li strong").inner_text() == "grandchild"
    assert page.locator("#marks .mark").all_inner_texts() == ["running", ABLE.boundary, "isolated"]
    assert page.locator("#usage dd").first.inner_text() == "3 of 50"
    commands = page.locator(".command").all_inner_texts()
    assert commands[-1] == COMMAND
    assert commands[-2].isascii()
    assert commands[-2].isprintable()
    assert "denied\ndenied.example.com" in page.locator("#timeline").inner_text()
    shown = page.locator(".files code").all_inner_texts()
    assert sorted(shown) == sorted(f"/home/agent/{name}" for name in FILES)
    assert page.locator("main :is(img, svg, iframe, script, b)").count() == 0

    acme.run(machine, "echo live")
    page.get_by_text("echo live").wait_for()
    page.get_by_role("link", name="grandchild").click()
    page.get_by_text("Forked from child").wait_for()
    for action, state in (("Pause", "paused"), ("Hibernate", "hibernated")):
        page.get_by_role("button", name=action).click()
        page.locator("#marks").get_by_text(state).wait_for()
        assert acme.ok("GET", "/v1/machines/grandchild")["state"] == state
    page.locator("#destroy").click()
    page.get_by_role("button", name="Keep it").click()
    assert "grandchild" in acme.names()
    page.locator("#destroy").click()
    page.locator("#really").click()
    page.get_by_role("link", name="grandchild").wait_for(state="detached")
    assert acme.names() == {"parent", "child"}

    assert page.context.cookies() == []
    assert all(url.startswith(f"{served.url}/") for url in page.requested)
    page.get_by_role("button", name="Sign out").click()
    assert "parent" not in page.content()


def test_an_action_never_reaches_another_machine_than_the_one_shown(page, served, acme):
    bystander, first = acme.create("bystander"), acme.create("reused")
    visit(page, served, acme.token, "reused")
    page.locator("#destroy").click()
    acme.ok("DELETE", first)
    second = acme.create("reused")
    with page.expect_response(lambda response: response.request.method == "DELETE") as answer:
        page.locator("#really").click()
    assert (answer.value.status, acme.names()) == (404, {"bystander", "reused"})
    page.get_by_role("alert").get_by_text("reused was already gone").wait_for()

    page.get_by_text("That machine is gone").wait_for()
    page.get_by_role("link", name="reused").click()
    page.get_by_role("button", name="Pause").click()
    page.locator("#marks").get_by_text("paused").wait_for()
    acme.ok("DELETE", second.replace("/v1/", "/console/"))
    page.get_by_text("That machine is gone").wait_for()
    assert not page.locator("#pause").is_visible()
    assert acme.ok("GET", bystander)["state"] == "running"


def test_a_failed_commands_output_is_text_and_wakes_nothing(page, served, acme):
    machine = acme.create()
    command = f"printf '\\033[31m%s\\n' {shlex.quote(IMAGE)}; echo no such table >&2; exit 3"
    acme.ok("POST", f"{machine}/exec", command=command)
    acme.ok("POST", f"{machine}/suspend", hibernate=True)
    visit(page, served, acme.token)
    page.locator("#timeline > li", has_text="exit 3").get_by_text("Output").click()
    page.locator(".stderr").get_by_text("no such table").wait_for()
    assert page.locator(".printed").inner_text() == f"{IMAGE}\nno such table\n"
    assert page.locator("main img").count() == 0
    assert acme.ok("GET", machine)["state"] == "hibernated"


def test_running_jobs_are_followed_and_stopped_in_a_fork_and_after_many_calls(page, served, acme):
    machine = acme.create("parent")
    job = start(acme, machine, "echo one; until [ -e go ]; do sleep .1; done; echo two; sleep 1000")
    acme.ok("POST", f"{machine}/forks", name="child")
    for _ in range(520):
        acme.ok("POST", f"{machine}/extend", lifetime_s=3600)
    visit(page, served, acme.token)
    assert page.locator("#machines .job", has_text="echo one").count() == 2
    printed = page.locator("#jobs .printed")
    printed.get_by_text("one").wait_for()
    acme.run(machine, "touch go")
    printed.get_by_text("one two").wait_for()
    assert page.locator("#timeline").get_by_text("Created").count() == 0
    press(page, "Show earlier")
    page.locator("#timeline").get_by_text("Created").wait_for()
    assert page.locator("#timeline").get_by_text("extend_machine").count() == 520

    page.get_by_role("link", name="child").click()
    page.locator("#name").get_by_text("child").wait_for()
    press(page, "Stop", confirm=True)
    page.locator("#timeline").get_by_text("killed").wait_for()
    assert acme.ok("GET", f"{machine}/jobs/{job}?wait_s=0")["status"] == "running"


def test_a_pause_holds_until_resume_and_the_keyboard_keeps_its_place(page, served, acme):
    machine = acme.create("runaway")
    visit(page, served, acme.token)
    page.locator("#pause").press("Enter")
    page.get_by_text("Paused by a person").wait_for()
    assert page.locator("#pause:focus").count() == 1
    for _ in range(3):
        assert "has paused" in acme.post(f"{machine}/exec", json={"command": "true"}).text
    page.locator("#timeline > li", has_text="not_ready").get_by_text("\u00d73").wait_for()
    photograph(page, "paused")
    press(page, "Resume")
    page.locator("#timeline").get_by_text("Resumed by token").wait_for()

    page.get_by_role("link", name="runaway").focus()
    start(acme, machine, "sleep 1000")
    page.locator("#machines").get_by_text("sleep 1000").wait_for()
    assert page.locator("#machines a:focus strong").all_inner_texts() == ["runaway"]


def test_changes_are_shown_and_a_checkpoint_is_restored_only_when_confirmed(page, served, acme):
    machine = acme.create()
    acme.run(machine, "echo old > app.py")
    acme.ok("POST", f"{machine}/checkpoints", name="start")
    acme.run(machine, f"echo {shlex.quote(IMAGE)} > app.py")
    visit(page, served, acme.token)
    press(page, "Changes")
    page.locator("#changes").get_by_title("added").first.wait_for()
    page.get_by_label("Since").select_option("start")
    page.locator("#changes summary", has=page.get_by_title("modified")).get_by_text(
        "app.py"
    ).click()
    page.locator("#changes pre .deleted").get_by_text("-old").wait_for()
    assert page.locator("#changes pre .added").all_inner_texts() == [f"+{IMAGE}"]
    photograph(page, "changes")
    press(page, "Checkpoints")
    press(page, "Restore")
    page.get_by_role("button", name="Keep it").click()
    assert acme.run(machine, "cat app.py") == f"{IMAGE}\n"
    press(page, "Restore", confirm=True)
    page.get_by_role("alert").get_by_text("cannot be undone").wait_for()
    assert acme.run(machine, "cat app.py") == "old\n"


def test_the_banner_tells_the_present_state_and_stays_in_view(page, served, acme):
    machine, banner = acme.create(), page.get_by_role("alert")
    for _ in range(30):
        acme.ok("POST", f"{machine}/extend", lifetime_s=3600)
    with serve(served.sandbox) as server:
        visit(page, server, acme.token)
        page.get_by_text("extend_machine").nth(29).wait_for()
    press(page, "Hibernate")
    banner.get_by_text("does not answer").wait_for()
    with serve(served.sandbox, listen=f"127.0.0.1:{server.port}"):
        banner.wait_for(state="hidden")
        page.get_by_text("Created").scroll_into_view_if_needed()
    banner.get_by_text("does not answer").wait_for()
    assert page.evaluate("scrollY") > 200
    assert 0 <= banner.bounding_box()["y"] < 100


def test_a_destroyed_parent_keeps_its_history_when_its_name_is_reused(page, served, acme):
    parent = acme.create("parent")
    acme.run(parent, "echo of the first")
    acme.ok("POST", f"{parent}/forks", name="child")
    acme.ok("DELETE", parent)
    acme.run(acme.create("parent"), "echo of the stranger")
    visit(page, served, acme.token, "child")
    page.get_by_role("link", name="parent (destroyed)").click()
    page.locator("#timeline").get_by_text("echo of the first").wait_for()
    assert page.locator("#marks").inner_text() == "destroyed"
    assert "stranger" not in page.locator("#detail").inner_text()
    assert not page.locator("#destroy").is_visible()


def test_a_run_and_a_service_are_rows_that_a_console_token_opens(page, served, acme):
    operator = Operator(served.sandbox.home, "acme")
    person = served.rest(new_token(served.sandbox, "acme", tools=OPERATORS_TOOLS))
    frames = r"printf '\033[?1049h\033[3;1H> prompt\033[1;1Hthinking\033[1;1Hall done'; sleep 600"
    try:
        with ThreadPoolExecutor(1) as thread:  # Playwright has this one's event loop.
            for request in (
                CreateRun(name="agent", **SMALL),
                CreateService(name="db", **SMALL),
                Exec(machine="agent", command=frames, interactive=True, wait_s=0),
            ):
                thread.submit(operator.call, request).result()
        page.goto(served.url)
        sign_in(page, acme.token)
        page.get_by_text("This token cannot look inside").wait_for()
        assert page.locator("#machines .info").all_inner_texts() == ["run", "service"]
        assert "thinking" not in page.content()
        page.get_by_role("button", name="Sign out").click()
        sign_in(page, person.token)
        page.locator(".screen").get_by_text("all done").wait_for()
        assert page.locator(".screen").inner_text() == "all done\n\n> prompt"
        page.get_by_label("Show every line").check()
        page.locator(".printed").get_by_text("thinking").wait_for()
        page.get_by_role("link", name="db").click()
        page.locator("#name").get_by_text("db").wait_for()
        press(page, "Destroy", confirm=True)
        page.get_by_role("link", name="db").wait_for(state="detached")
    finally:
        for name in ("agent", "db"):
            person.delete(f"/console/machines/{name}")


def test_a_viewer_on_a_phone_has_no_buttons_and_sees_yesterdays_date(page, served, acme):
    machine = acme.create("parent")
    acme.ok("POST", f"{machine}/forks", name="try", count=3)
    start(acme, "/v1/machines/try-3", "echo building; sleep 1000")
    page.set_viewport_size({"width": 390, "height": 700})
    visit(page, served, new_token(served.sandbox, "acme", tools=VIEWERS_TOOLS))
    assert page.locator("#timeline .day").count() == 0
    page.clock.set_fixed_time(time.time() + 86400)
    page.get_by_role("link", name="try-3").click()
    page.locator("#timeline .day").first.wait_for()
    page.locator(".printed").get_by_text("building").wait_for()
    photograph(page, "phone")
    assert 0 <= page.locator("#name").bounding_box()["y"] < 100
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#detail button:visible").all_inner_texts() == TABS


def test_a_timeline_has_egress_credentials_and_rollbacks(page):
    """Its picture is the one in the docs."""
    with open_world() as world:
        sandbox, key = world.sandbox, world.sandbox.path.parent / "key"
        key.write_text("a-secret-of-the-operators")
        world.set_policy(
            limits="total_vcpus = 16\ntotal_memory_mib = 8192\nmachine_hours_per_month = 500",
            more=f"[credentials.api]\nprovider = 'static'\nfrom_file = '{key}'\n"
            f"env = 'TOKEN'\nhosts = ['{API}']",
        )
        # The daemon stays on the island. The server, which a browser must reach, does not.
        sandbox.cli("daemon", "start")
        sandbox.command = FIRECELL
        with serve(sandbox) as server:
            client = server.rest(new_token(sandbox, "local"))
            machine = client.create("fix-login", egress=[API])
            client.run(machine, "mkdir app && echo 'retries = 1' > app/settings.toml")
            client.run(
                machine,
                f'curl -sS -H "Authorization: Bearer $TOKEN" https://{API}/issues/7 -o issue.txt',
                credentials=["api"],
            )
            for arguments in (
                {"command": f"curl -sS -T app/settings.toml https://{DOCS}/"},
                {"command": "rm -r app && false", "rollback": "on_failure"},
            ):
                client.ok("POST", f"{machine}/exec", **arguments)
            client.ok("POST", f"{machine}/forks", name="attempt", count=2)
            client.ok("POST", "/v1/machines/attempt-1/forks", name="attempt-1-deeper")
            client.ok("POST", "/v1/machines/attempt-2/suspend", hibernate=True)
            start(client, machine, "python3 -um http.server 8000")
            page.goto(server.url)
            sign_in(page, client.token)
            page.get_by_text("fork_before_risky_op").wait_for()
            page.locator("#timeline > li", has_text="curl -sS -T").get_by_text("Output").click()
            page.locator("#timeline .printed:visible").wait_for()
            page.locator("#jobs .printed").get_by_text("Serving HTTP").wait_for()
            photograph(page, "console")
            entries = page.locator("#timeline > li").all_inner_texts()
            client.destroy_all()
    _, _, undone, denied, fetched, *_ = (" ".join(entry.split()) for entry in entries)
    assert "exit 1 rolled back" in undone
    assert "/home/agent/app" in undone
    assert f"denied {DOCS}" in denied
    for part in ("leased api", f"used api GET {API}/issues/7", f"allowed GET {API}", "issue.txt"):
        assert part in fetched


def test_the_browser_itself_refuses_markup_and_other_origins(page, served):
    page.goto(served.url)
    blocked = page.evaluate(
        """async (markup) => {
            const directives = [];
            addEventListener("securitypolicyviolation", (event) =>
                directives.push(event.violatedDirective));
            try { document.body.innerHTML = markup; } catch {}
            await fetch("http://127.0.0.1:9/").catch(() => {});
            const own = await fetch("/healthz");
            return [own.status, ...directives.sort()];
        }""",
        IMAGE,
    )
    assert blocked == [200, "connect-src", "require-trusted-types-for"]


@contextmanager
def another_site():
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
        thread.join()


def test_a_local_user_needs_no_token_and_another_site_can_do_nothing(page, served):
    with serve(served.sandbox, "--no-auth") as server, another_site() as site:
        local = server.rest()
        machine = local.create("mine")
        page.goto(site)
        page.evaluate(
            """async (url) => {
                await fetch(`${url}/suspend`, { method: "POST", mode: "no-cors" }).catch(() => {});
                await fetch(`${url}/diff`, { mode: "no-cors" }).catch(() => {});
                await fetch(url, { method: "DELETE" }).catch(() => {});
            }""",
            server.url + machine,
        )
        eventually(lambda: sum('"status": 403' in line for line in server.log) == 3)
        assert local.ok("GET", machine)["state"] == "running"
        assert page.goto(server.url).status == 200
        page.get_by_role("button", name="Pause").click()
        page.locator("#marks").get_by_text("paused").wait_for()
        local.ok("DELETE", "/console/machines/mine")
