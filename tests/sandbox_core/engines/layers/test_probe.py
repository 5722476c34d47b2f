import subprocess
import sys

from sandbox_core.engines.layers import probe


def test_a_device_that_opens_but_cannot_be_mounted_is_an_obstacle():
    command = [sys.executable, "-m", probe.__name__]
    replace = 'mount --bind /dev/null /dev/fuse && exec "$@"'
    without = ["unshare", "--mount", "--map-root-user", "sh", "-c", replace, "-", *command]
    assert subprocess.check_output(command, text=True) == ""
    assert subprocess.check_output(without, text=True).startswith("/dev/fuse cannot be mounted")
