"""Finding an agent's key in what a person has pasted. No message quotes any of it."""

import json
import re

MAX_PASTED_BYTES = 16 * 1024
_MIN_KEY_CHARS = 16

WANTED = {
    "claude": "an Anthropic API key, or the token that `claude setup-token` prints",
    "codex": "an OpenAI API key",
    "gemini": "a Gemini API key from Google AI Studio",
}
_REFRESHED = "a sign-in that must be refreshed, which would put new tokens in the machine"
# The first that matches counts.
_REFUSED = {
    r"sk-ant-admin|sk-admin-": "an admin key, which manages other keys and calls no model",
    r"sk-ant-ort|rt[_.]|1//|ya29\.|eyJ|\{": _REFRESHED,
    r"sk-ant-sid|sess-": "a browser's session",
    r"at-": "a ChatGPT workspace's access token, which firecell does not support",
    r"sk-or-|xai-|gsk_|hf_|gh[opsu]_|github_pat_|AKIA|ASIA": "a key for another service",
    r"firecell_": "a placeholder or token of firecell's own",
}
_VENDORS = {"claude": r"sk-ant-", "codex": r"sk-(?!ant-)", "gemini": r"AIza|AQ\."}

# A byte order mark, what web pages put in long words, and a terminal's marks around a paste.
_INVISIBLE = re.compile("[\ufeff\u00ad\u200b-\u200f\u2060]|\x1b\\[20[01]~")
_LEAD = re.compile(r'((export|set)\s+"?|\$env:)?\w*(key|token)\s*=\s*|Bearer\s+', re.IGNORECASE)
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


class BadKeyError(ValueError):
    """What is wrong with it, and the remedy."""


def read_key(agent: str, pasted: bytes) -> str:
    """Raises BadKeyError."""

    def bad(cause: str) -> BadKeyError:
        return BadKeyError(f"{cause}. Give {WANTED[agent]}.")

    if len(pasted) > MAX_PASTED_BYTES:
        raise bad("That is too long for a key")
    try:
        text = pasted.decode(json.detect_encoding(pasted))  # PowerShell writes UTF-16.
    except UnicodeDecodeError:
        raise bad("That is not text") from None
    lines = _lines(text)
    key = "".join(lines)
    if not key:
        raise bad("There was no key")
    for form, what in _REFUSED.items():
        if re.match(form, key):
            raise bad(f"That is {what}")
    if (vendor := agent_of_key(key)) not in (agent, None):
        raise bad(f"That is a key for {vendor}, which `firecell login {vendor}` saves")
    if "..." in key or "\u2026" in key or "**" in key:
        raise bad("That is a key as a web page shortens it, with a part left out")
    if any(map(agent_of_key, lines[1:])) or (vendor and key[: len(key) // 2] * 2 == key):
        raise bad("That is more than one key")
    if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", key):
        raise bad("That has a space or another character that no key has, so it is not a key alone")
    if len(key) < _MIN_KEY_CHARS:
        raise bad("That is too short for a key")
    return key


def _lines(text: str) -> list[str]:
    """Of the key alone, which a terminal may have wrapped and indented."""
    text = _INVISIBLE.sub("", text).strip().removesuffix(";").strip(_QUOTES)
    if lead := _LEAD.match(text):
        text = text[lead.end() :].strip(_QUOTES)
    return [line.strip() for line in text.splitlines() if line.strip()]


def agent_of_key(key: str) -> str | None:
    """None for a form that is not known, such as a company's gateway may give out."""
    return next((agent for agent, form in _VENDORS.items() if re.match(form, key)), None)
