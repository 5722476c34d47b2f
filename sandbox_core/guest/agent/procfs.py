"""The kernel's small files, in /proc and in cgroups."""


def write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def read(path: str, max_bytes: int = -1) -> bytes:
    with open(path, "rb") as file:
        return file.read(max_bytes)


def field(content: bytes, name: bytes) -> int:
    words = content.split()
    return int(words[words.index(name) + 1])


def foreground_group(pid: int) -> int:
    """Of that process's terminal. gVisor answers tcgetpgrp(3) only within the same session."""
    return int(read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[5])
