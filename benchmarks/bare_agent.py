"""The least that an agent can be: read a line, run it with bash, write the output.

It is the guest's first process, on the same kernel, interpreter and image as the real one.
"""

import contextlib
import os
import select
import socket
import subprocess
import time

SETUP = """
mount -t squashfs -o ro /dev/vdc /image
mount -t ext4 -o noatime,noinit_itable /dev/vdd /disk
mkdir /disk/upper /disk/work
mount -t overlay -o lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work overlay /machine
mount -t devtmpfs dev /machine/dev
mount -t proc proc /machine/proc
"""
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/root", "SHELL": "/bin/bash"}


def serve(connection: int) -> None:
    while command := os.read(connection, 4096):
        argv = ["/bin/bash", "-c", os.fsdecode(command)]
        output = subprocess.run(argv, capture_output=True, env=ENVIRONMENT, check=False).stdout
        os.write(connection, output + b"\0")


def main() -> None:
    for command in SETUP.strip().splitlines():
        subprocess.run(["/usr/bin/busybox", *command.split()], check=True)
    os.chroot("/machine")
    os.chdir("/")
    if os.environ["firecell_line"] == "vsock":  # noqa: SIM112
        with socket.socket(socket.AF_VSOCK) as listener:
            listener.bind((socket.VMADDR_CID_ANY, 1024))
            listener.listen()
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError):
                    serve(connection.fileno())
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.01)
    port = os.open(f"/dev/{ports[0]}", os.O_RDWR)
    # A port with nobody at the other end reads as ended, so wait for a change.
    changes = select.epoll()
    changes.register(port, select.EPOLLIN | select.EPOLLET)
    while True:
        serve(port)
        changes.poll()


if __name__ == "__main__":
    main()
