"""What installers, dev servers and their users expect of a machine."""

import pytest

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

INSTALL = """
mkdir -p ~/.{0}/bin && printf '#!/bin/sh\\necho {0}' > ~/.{0}/bin/{0} && chmod +x ~/.{0}/bin/{0}
echo 'export PATH=~/.{0}/bin:$PATH' >> ~/{1}
"""


async def test_what_an_installer_adds_to_a_profile_works_in_the_next_command(machine):
    missing = await machine.exec("one")
    assert missing["exit_code"] == 127
    assert "apt-get install" in missing["notes"][0]
    await machine.run(INSTALL.format("one", ".profile"))
    assert await machine.run("one") == "one\n"

    # As nvm does: a function, below the line at which ~/.bashrc turns away all but a terminal.
    await machine.run("""echo 'two() { echo "two $1"; }; export READ=$READ+' >> ~/.bashrc""")
    assert await machine.run("one; two 2; echo $READ") == "one\ntwo 2\n+\n"
    typed = await machine.exec("read; two $REPLY", interactive=True)
    await machine.call("send_to_job", job=typed["job"], stdin="3\n")
    assert (await machine.call("read_job", job=typed["job"]))["stdout"] == "3\ntwo 3\n"

    await machine.run("echo 'export ALL=1' > /etc/profile.d/all.sh", user="root")
    for user in ("agent", "root"):
        assert await machine.run("echo $ALL", user=user) == "1\n"


async def test_a_comment_does_not_pass_for_reading_bashrc(machine):
    await machine.run("echo '# . ~/.bashrc' > ~/.bash_profile; echo 'export A=1' >> ~/.bashrc")
    assert await machine.run("echo $A") == "1\n"


async def test_the_callers_variables_and_a_named_shells_win_over_a_profile(machine):
    await machine.run("export A=shell", shell="s")
    await machine.run("echo 'export A=profile B=profile C=$C+' >> ~/.profile")
    assert await machine.run("echo $A $B", env={"B": "caller"}) == "profile caller\n"
    for _ in range(2):
        assert await machine.run("echo $A $B $C", shell="s") == "shell profile +\n"
    await machine.run(INSTALL.format("late", ".bashrc"), shell="s")
    assert await machine.run("late; PATH=/first:$PATH", shell="s") == "late\n"
    assert await machine.run("late; echo ${PATH%%:*}", shell="s") == "late\n/first\n"
    assert await machine.run("echo ${B-none}", env={"BASH_ENV": ""}) == "none\n"
    assert await machine.run("echo $B", env={"SHELLOPTS": "errexit:nounset"}) == "profile\n"
    assert await machine.run("ls /dev/fd/", env={"POSIXLY_CORRECT": "1"}) == "0\n1\n2\n3\n"


async def test_a_profile_is_read_again_only_once_some_file_has_changed(tools):
    machine = await tools.create(egress=["@go"])  # Else Go's variables could arrive meanwhile.
    await machine.run("echo one > version; echo 'export A=\"$(<version) $SRANDOM\"' >> ~/.profile")
    first = await machine.run("echo $A")
    assert first.startswith("one ")
    assert await machine.run("echo $A") == first
    await machine.call("write_file", path="version", text="two")
    assert (await machine.run("echo $A")).startswith("two ")


async def test_a_fork_reads_its_profile_for_itself(machine):
    await machine.run("echo 'export A=$HOSTNAME' >> ~/.profile")
    assert await machine.run("echo $A") == f"{machine.name}\n"
    fork = await machine.fork()
    assert await fork.run("echo $A") == f"{fork.name}\n"


async def test_a_bad_profile_spoils_no_command(machine):
    async def run_after(profile):
        await machine.call("write_file", path=".bash_profile", text=f"export A=1\n{profile}\n")
        result = await machine.exec("cat; pwd; echo $A $-; ls /dev/fd/ | wc -l", stdin="in\n")
        assert (result["exit_code"], result["effects"]) == (0, {})
        return result["stdout"], result["stderr"]

    for sloppy in ("echo out; echo err >&2; read; cd /; sleep 300 & set -eux", "false\nif"):
        assert await run_after(sloppy) == ("in\n/home/agent\n1 hBc\n4\n", "")
    for fatal in ("exit 3", "sleep 300"):
        stdout, stderr = await run_after(fatal)
        assert stdout == "in\n/home/agent\nhBc\n4\n"
        assert "/home/agent/.bash_profile" in stderr


async def test_root_reads_no_profile_that_agent_can_write(machine):
    await machine.run("echo 'export A=agent' >> ~/.profile")
    links = "ln -s ~agent/.profile ~/.bash_profile; ln -s ~agent/.profile /etc/profile.d/a.sh"
    await machine.run(f"{links}; echo 'export B=root' >> ~/.bashrc", user="root")
    look = {"command": "echo ${A-none} $B", "user": "root"}
    assert await machine.run(**look) == "none root\n"


async def test_root_reads_its_own_home_whatever_the_call_says(machine):
    await machine.run("echo 'export A=agent' >> ~/.bashrc")
    await machine.run("echo 'export B=root' >> ~/.profile", user="root")  # It reads ~/.bashrc.
    look = machine.run("echo ${A-none} $B ~", user="root", env={"HOME": "/home/agent"})
    assert await look == "none root /home/agent\n"


async def test_root_follows_no_link_that_agent_can_redirect(machine):
    links = """echo 'export A=1' > /opt/a; echo 'export B=1' | tee /opt/b > ~agent/b
    ln -s /opt/b ~agent/link; ln -s ../../opt/a ~agent/b ~agent/link /etc/profile.d/
    cd /etc/profile.d; for name in a b link; do mv $name $name.sh; done"""
    await machine.run(links, user="root")
    assert await machine.run("echo $A ${B-none}") == "1 1\n"
    assert await machine.run("echo $A ${B-none}", user="root") == "1 none\n"


@pytest.mark.parametrize("shell", [None, "s"])
async def test_a_search_for_processes_does_not_find_its_own_command(machine, shell):
    assert await machine.run("pgrep -f absent || echo none", shell=shell) == "none\n"
    await machine.run("sleep 301 &")
    assert await machine.run("pkill -f 'sleep 301' && echo alive", shell=shell) == "alive\n"

    command = f"# ps {'x' * 99_000}\ncat; echo $0 $#; env | grep -c xxxxx; absent"
    result = await machine.exec(command, stdin="in\n", shell=shell)
    assert (result["exit_code"], result["stdout"]) == (127, "in\nbash 0\n0\n")
    assert result["stderr"] == "bash: line 2: absent: command not found\n"


async def test_bash_still_becomes_the_last_program_of_a_command(machine):
    await machine.run("echo 'export A=1' >> ~/.profile")
    assert await machine.run("cd / && cat /proc/$$/comm # a.ps ps.txt --ps $ps") == "cat\n"


async def test_git_as_root_runs_nothing_of_agents_repository_and_says_why(machine):
    await machine.run("git init -q app && git -C app config core.fsmonitor 'id -un >> /tmp/ran; :'")
    result = await machine.exec("git status", cwd="/home/agent/app", user="root")
    assert result["exit_code"] == 128
    assert "leave out `user`" in result["notes"][0]
    assert await machine.run("git -C app status -s; sort -u /tmp/ran") == "agent\n"


async def test_limits_and_locale(machine):
    look = 'ulimit -n; touch /dev/shm/mine; LC_ALL=en_US.UTF-8 /usr/bin/printf "%\'d" 1000'
    assert await machine.run(look) == "65536\n1,000"
    # More of each than Linux allows by default, in a machine of this size.
    watch = """
import ctypes, os
libc = ctypes.CDLL(None)
watchers = [libc.inotify_init() for _ in range(200)]
paths = [f"/dev/shm/{n}".encode() for n in range(100)]
for path in paths: os.mkdir(path)
print(sum(libc.inotify_add_watch(each, path, 2) > 0 for each in watchers for path in paths))
"""
    assert await machine.run("python3", stdin=watch) == "20000\n"


async def test_each_user_can_install_a_program_with_npm(machine):
    package = """mkdir tool && cd tool && printf '#!/usr/bin/env node\\nconsole.log(6*7)' > tool.js
    echo '{"name": "tool", "version": "1.0.0", "bin": "tool.js"}' > package.json"""
    await machine.run(package)
    install = "npm install -gs --offline --install-links /home/agent/tool && which tool && tool"
    assert await machine.run(install, wait_s=200) == "/home/agent/.local/bin/tool\n42\n"
    assert await machine.run(install, wait_s=200, user="root") == "/usr/local/bin/tool\n42\n"
