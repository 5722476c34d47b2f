"""Which files usually hold secrets. They never come out, and go in only if git tracks them."""

import fnmatch
import re

from sandbox_core.workspace.paths import Parts, fold

_NAMES = """
    .env .env.* .env-* *.env .envrc .dev.vars .secrets secrets.json secrets.toml secrets.y*ml
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx
    .ssh .gnupg .aws .azure .kube kubeconfig .password-store
    .netrc _netrc .git-credentials .gitcookies .npmrc .pypirc .pgpass .my.cnf .htpasswd .s3cfg
    .boto .dockercfg .vault-token .terraformrc *.tfstate *.tfstate.*
    credentials.json .credentials.json credentials.toml *_credentials.json client_secret*.json
    service-account*.json service_account*.json .mcp.json .claude.json
"""
_SECRET = re.compile("|".join(map(fnmatch.translate, _NAMES.split())))
_SECRET_IN_DIRECTORY = {
    (".docker", "config.json"),
    (".git", "credentials"),
    (".cargo", "credentials"),
    (".gem", "credentials"),
    (".config", "gcloud"),
    (".config", "gh"),
    (".claude", "settings.local.json"),
}
_PUBLIC = re.compile(r".*\.(example|sample|template|dist|defaults|pub)|(example|sample|go)\.env")
# A package may be called `kubeconfig`, and a test `id_rsa_test.go`. A hidden name is never code.
_SOURCE = re.compile(r"[^.].*\.(c|cc|cpp|cs|go|h|java|js|jsx|kt|php|py|rb|rs|swift|ts|tsx)")
_PRIVATE_KEY = re.compile(rb"\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY")
# Branches may have any name.
_GIT_REFERENCES = {(".git", "refs"), (".git", "logs")}


def is_secret(path: Parts, is_directory: bool = False) -> bool:
    """By its own name or a parent's. `path` is from the workspace."""
    parent, may_be_source = "", is_directory or (path and _SOURCE.fullmatch(fold(path[-1])))
    for name in map(fold, path):
        if (parent, name) in _GIT_REFERENCES:
            return False
        if (parent, name) in _SECRET_IN_DIRECTORY:
            return True
        is_harmless = _PUBLIC.fullmatch(name) or (may_be_source and not name.startswith("."))
        if _SECRET.match(name) and not is_harmless:
            return True
        parent = name
    return False


def holds_private_key(name: str, start: bytes) -> bool:
    """For what a name does not tell: a key may have any, and a `.pem` may be a certificate."""
    if fold(name).endswith(".pem"):
        return b"PRIVATE KEY" in start or b"-----BEGIN " not in start
    return _PRIVATE_KEY.match(start) is not None
