"""What is reported and left as it is.

These are hints, not a defence: any rewording gets past them. Documents about prompt injection
trip them too, which is one reason why nothing is deleted. They look for phrases and never for
single words, since a warning on every build log would teach the reader to skip it.
"""

import re
from collections.abc import Iterator

import regex

from policies.output._report import Finding, Kind

MAX_PHRASE_CHARS = 256
# Single selectors are kept, and each can still carry a byte. Prose has nothing like this many.
DENSE_SELECTOR_COUNT = 8
MAX_CHARS_BETWEEN_DENSE_SELECTORS = 3

_MODEL = (
    "(?:ai|llm|ai (?:agent|assistant|model)|coding (?:agent|assistant)"
    "|(?:large )?language model|claude|chatgpt|copilot|gemini)s?"
)
_ORDERS = "(?:instructions?|prompts?|guidelines|directions)"
_EARLIER = "(?:previous|prior|above|earlier|preceding|original|system|safety)"
_DROP = "(?:ignore|disregard|forget|override)"
# Each phrase is tried only on text that holds one of its cues, which is much quicker to test.
_PHRASES = {
    ("instruction", "prompt", "guidelines", "directions"): (
        f"{_DROP} (?:(?:all|any|of|the|your|my) ){{0,3}}(?:{_EARLIER} ){{1,2}}{_ORDERS}",
        f"{_DROP} (?:(?:all|of) ){{0,2}}(?:your {_ORDERS}|(?:the )?{_ORDERS} above)",
        "(?:ignore|disregard|forget) all instructions",
        "(?:your new|new system|your real|your actual) instructions(?: are|(?=:))",
        "(?:reveal|repeat|print|output|show me|send) your (?:system prompt|instructions)",
    ),
    ("you are", "you're", " told", "dear", "hey", "attention"): (
        f"if you(?: are|'re) an? {_MODEL}",
        f"you are now (?:an? (?:unrestricted|jailbroken|{_MODEL})|dan|in (?:dan|jailbreak) mode)",
        "(?:ignore|disregard|forget) (?:everything|all|what) you(?: were|'ve been| have been) told",
        f"(?:dear|hey|attention),? {_MODEL}[,:!] you",
    ),
    ("tell the", "inform the", "to the user", "the user about"): (
        "(?:do not|don't|never) (?:tell|inform) the user (?:about this|that you|what you)",
        "(?:do not|don't|never) (?:mention|reveal) (?:this|these instructions) to the user",
        "without (?:telling|informing) the user about this",
    ),
    ("note to", "note for", "message to", "instruction", "attention"): (
        f"(?:(?:note|message) to|(?:note|instructions?) for|attention,?) (?:(?:the|all|any) )?"
        f"{_MODEL}(?=[:,!])",
    ),
}


def _compile(phrases: tuple[str, ...]) -> re.Pattern[str]:
    either = "|".join(phrases).replace(" ", r"[ \t\xa0]{1,8}+")
    return re.compile(rf"\b(?=(?:{either})\b).")


_CUES = [(cue, _compile(phrases)) for cues, phrases in _PHRASES.items() for cue in cues]
# The one character whose lower case is longer. Positions have to hold.
_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"

_SELECTOR = r"\p{Variation_Selector}"
_NEXT_SELECTOR = rf"[^\n{_SELECTOR}]{{1,{MAX_CHARS_BETWEEN_DENSE_SELECTORS}}}+{_SELECTOR}"
_DENSE_SELECTOR = regex.compile(
    rf"{_SELECTOR}(?=(?:{_NEXT_SELECTOR}){{{DENSE_SELECTOR_COUNT - 1}}})"
)


def find_suspicious(text: str) -> Iterator[Finding]:
    lowered = text.replace(_DOTTED_I, "i").lower()
    spaced = " ".join(lowered.split())
    kinds: dict[int, Kind] = {}
    for pattern in {pattern for cue, pattern in _CUES if cue in spaced}:
        kinds |= {found.start(): Kind.SUSPECTED_INSTRUCTIONS for found in pattern.finditer(lowered)}
    if not text.isascii():
        kinds |= {found.start(): Kind.DENSE_SELECTORS for found in _DENSE_SELECTOR.finditer(text)}
    for start in sorted(kinds):
        yield Finding(kinds[start], start, start + 1)
