"""Guessing whether a file holds a secret. No I/O. This stops accidents only."""

import re

_NAME = re.compile(
    r"(credentials?|secrets?|tokens?|auth|oauth_creds)(\.(json|toml|ya?ml|txt|ini))?"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(env|pem|key|p12|pfx)",
    re.IGNORECASE,
)
# Examples, such as `sk-your-key-goes-here`, seldom have a digit, and keys nearly always do.
_RANDOM = rb"(?=[\w+/.-]{0,64}[0-9])(?=[\w+/.-]{0,64}[A-Za-z])[\w+/-]{20}"
_CONTENT = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
    rb"|\b(sk-|[sr]k_live_|gh[opsur]_|github_pat_|glpat-|xox[abeprs]-|AIza|npm_|hf_|pypi-|ya29\.)"
    + _RANDOM
    + rb"|\b(AKIA|ASIA)[0-9A-Z]{16}\b"
    rb"|\beyJ[\w-]{10,500}\.eyJ"
    rb"|://[^\s/:@]{1,64}:(?![$<{]|pass(word)?@)[^\s/@]{6,128}@"
    rb"""|(?i:(key|token|secret|password)["']?[ \t]{0,8}[:=][ \t]{0,8}["']?|bearer )""" + _RANDOM
)


def looks_secret(name: str, content: bytes) -> bool:
    # Without its NULs, text in UTF-16 is searched too.
    return bool(_NAME.fullmatch(name) or _CONTENT.search(content.replace(b"\0", b"")))
