"""OCI images written from plain data, and a real registry on loopback to serve them."""

import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pytest

from sandbox_core.system.programs import find_program

USER, PASSWORD = "tester", "open-sesame"
_PASSWORD_BCRYPT = "$2b$04$Tl0McngCQmb5Q62uCdfldO5oHYhzjzIFSLxL//B8ou03ySIuzCceu"
_MEDIA = "application/vnd.oci.image"
_TIMEOUT_S = 60


def needs(*programs):
    """A mark that skips unless all are installed."""
    missing = [name for name in programs if not find_program(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def member(name, kind, content=b"", *, xattrs=None, **fields):
    """One member of a layer. `fields` are those of `TarInfo`; no name is checked or tidied."""
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(content)
    info.pax_headers = {f"SCHILY.xattr.{key}": value for key, value in (xattrs or {}).items()}
    for key, value in fields.items():
        setattr(info, key, value)
    return info, content


def file(name, content=b"", *, mode=0o644, **fields):
    content = content.encode() if isinstance(content, str) else content
    return member(name, tarfile.REGTYPE, content, mode=mode, **fields)


def directory(name, *, mode=0o755, **fields):
    return member(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target, mode=0o777)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def whiteout(name):
    path = PurePosixPath(name)
    return file(str(path.with_name(f".wh.{path.name}")))


def opaque(name):
    """Hides all that lower layers have in a directory."""
    return file(f"{name}/.wh..wh..opq")


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _image(layers, *, env=(), working_dir="", architecture="amd64", os="linux"):
    """Its configuration and its layers. A layer is a list of members, or a tar's bytes."""
    tars = [layer if isinstance(layer, bytes) else tar(layer) for layer in layers]
    config = {
        "architecture": architecture,
        "os": os,
        "config": {"Env": list(env), "WorkingDir": working_dir},
        "rootfs": {"type": "layers", "diff_ids": [_digest(each) for each in tars]},
    }
    return json.dumps(config).encode(), tars


def _layout_files(layers, **settings):
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind, content):
        digest = _digest(content)
        files[f"blobs/{digest.replace(':', '/')}"] = content
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest, "size": len(content)}

    config, tars = _image(layers, **settings)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "config": blob("config.v1+json", config),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in tars],
    }
    entry = blob("manifest.v1+json", json.dumps(manifest).encode())
    entry["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    return files


def _docker_files(layers, **settings):
    config, tars = _image(layers, **settings)
    files = {f"{index}/layer.tar": each for index, each in enumerate(tars)}
    manifest = [{"Config": "config.json", "RepoTags": ["app:latest"], "Layers": list(files)}]
    return {**files, "config.json": config, "manifest.json": json.dumps(manifest).encode()}


def write_layout(path, layers, **settings):
    """`settings` are `env` (a list of NAME=value), `working_dir`, `architecture` and `os`."""
    for name, content in _layout_files(layers, **settings).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def write_archive(path, layers, *, kind="oci", gzipped=False, **settings):
    """An oci-archive or, with `kind="docker"`, what `docker save` writes."""
    files = {"oci": _layout_files, "docker": _docker_files}[kind](layers, **settings)
    content = tar(file(name, content) for name, content in files.items())
    path.write_bytes(gzip.compress(content, 1) if gzipped else content)
    return path


@dataclass(frozen=True)
class Registry:
    address: str

    def push(self, name, layers, **settings):
        """Store an image as `name`, such as team/app:1, and return its whole reference."""
        reference = f"{self.address}/{name}"
        with tempfile.TemporaryDirectory() as scratch:
            layout = write_layout(Path(scratch, "layout"), layers, **settings)
            command = [find_program("skopeo"), "--insecure-policy", "copy", "--quiet"]
            command += ["--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"]
            command += [f"oci:{layout}", f"docker://{reference}"]
            subprocess.run(command, check=True, env={"HOME": scratch}, timeout=_TIMEOUT_S)
        return reference


@contextmanager
def registry(*, login=False, tls=None):
    """`login` demands USER and PASSWORD. `tls` is the files of a certificate and of its key."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as reserved:
        # Bound but not listening: the registry can take this port, and nothing else is given it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        host, port = reserved.getsockname()
        config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": f"{scratch}/storage"}},
            "http": {"addr": f"{host}:{port}"},
        }
        if tls:
            config["http"]["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
        if login:
            Path(scratch, "users").write_text(f"{USER}:{_PASSWORD_BCRYPT}\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": f"{scratch}/users"}}
        Path(scratch, "config.yml").write_text(json.dumps(config))
        command = [find_program("docker-registry"), "serve", f"{scratch}/config.yml"]
        with subprocess.Popen(command, env={}) as process:
            try:
                _wait_listening(process, host, port)
                yield Registry(f"{host}:{port}")
            finally:
                process.kill()


def _wait_listening(process, host, port):
    deadline = time.monotonic() + _TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection((host, port), _TIMEOUT_S):
            return
        time.sleep(0.02)
    raise AssertionError("the registry did not start")
