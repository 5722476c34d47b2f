"""Characters that a model reads and a person does not see.

The test is Unicode's Default_Ignorable_Code_Point. The category Cf would miss selectors and
fillers, and take in visible Arabic signs. Many languages and most emoji need some of these
characters, so each run of them is judged whole: it stays only if all of it is one of the uses
listed here. Every use is defined by visible neighbours that no stage takes away, which is why a
second cleaning agrees with the first.
"""

from collections.abc import Iterator

import regex

from policies.output._report import Finding, Kind

# Between a letter and a joiner: a nukta, a vowel sign, a tone and a virama at most.
MAX_MARKS_BEFORE_JOINER = 4
# Between a direction mark and the right-to-left text that it serves: room for a price or a date.
MAX_NEUTRAL_CHARS = 16
REACH_CHARS = MAX_NEUTRAL_CHARS + MAX_MARKS_BEFORE_JOINER + 2
# How far a cut moves to keep a sequence whole. The longest emoji has ten code points.
MAX_CLUSTER_CHARS = 16

# Unicode leaves the interlinear annotation controls out of the property, but few fonts show them.
INVISIBLE = r"[\p{Default_Ignorable_Code_Point}\ufff9-\ufffb]"


def _letters(scripts: str) -> str:
    listed = "".join(rf"\p{{Script_Extensions={script}}}" for script in scripts.split())
    return rf"[[{listed}]&&\p{{L}}&&\P{{Script=Common}}]"


def _beside(letter: str, char: str) -> str:
    return rf"(?<={letter}{_MARKS}){char}|{char}(?={letter})"


def _flag(region: str) -> str:
    return "".join(chr(0xE0000 + ord(char)) for char in region) + "\N{CANCEL TAG}"


_MARKS = rf"[\p{{M}}--{INVISIBLE}]{{0,{MAX_MARKS_BEFORE_JOINER}}}"
_EMOJI = r"[[\p{Extended_Pictographic}\p{Emoji}]--\p{ASCII}]"
_MONGOLIAN = _letters("Mongolian")
_SHAPED = _letters(
    "Adlam Arabic Balinese Bengali Chakma Devanagari Gujarati Gurmukhi Hanifi_Rohingya Hebrew "
    "Javanese Kannada Khmer Malayalam Mandaic Meetei_Mayek Mongolian Myanmar Newa Nko Oriya "
    "Sinhala Syriac Tamil Telugu Thaana Tibetan Tifinagh"
)
_UNSPACED = _letters("Balinese Javanese Khmer Lao Myanmar Tai_Tham Thai Tibetan")
_RIGHT_TO_LEFT = rf"[[\p{{Bidi_Class=R}}\p{{Bidi_Class=AL}}]--{INVISIBLE}]"
_NEUTRALS = rf"""[ \xa0!"%'()+,\-./:;?\xab\xbb\u060c\p{{Nd}}]{{0,{MAX_NEUTRAL_CHARS}}}"""
_DIRECTION_MARK = r"[\u061c\u200e\u200f]"
# The blocks that have standardized variants, apart from ideographs and Mongolian.
_HAS_VARIANTS = (
    r"[\u2018\u2019\u201c\u201d\u2200-\u22ff\u2a00-\u2aff\u3001\u3002\uff01\uff0c\uff0e\uff1f"
    rf"{_letters('Egyptian_Hieroglyphs Manichaean Myanmar Phags_Pa')}]"
)

_USES = (
    rf"(?<={_EMOJI})(?:\ufe0f?\u200d(?={_EMOJI})|[\ufe0e\ufe0f])",
    r"(?<=[0-9#*])\ufe0f(?=\u20e3)",
    rf"(?<=\U0001f3f4)(?:{_flag('gbeng')}|{_flag('gbsct')}|{_flag('gbwls')})",
    # One side is enough: Persian puts a non-joiner between a Latin word and its plural ending.
    _beside(_SHAPED, r"[\u200c\u200d]"),
    _beside(_UNSPACED, r"[\u200b\u2060]"),
    rf"(?<={_RIGHT_TO_LEFT}{_MARKS}{_NEUTRALS}){_DIRECTION_MARK}",
    rf"{_DIRECTION_MARK}(?={_NEUTRALS}{_RIGHT_TO_LEFT})",
    r"(?<=[\p{Ideographic}&&\p{L}])[\ufe00-\ufe02\U000e0100-\U000e01ef]",
    rf"(?<={_HAS_VARIANTS})[\ufe00-\ufe02]",
    rf"(?<={_MONGOLIAN})(?:[\u180b-\u180d\u180f][\u180e\u200d]?|\u180e)",
)
_NEEDED = regex.compile(rf"(?:{'|'.join(_USES)})(?!{INVISIBLE})", regex.VERSION1)
_RUN = regex.compile(rf"{INVISIBLE}+")

_TAG = r"[\U000e0000-\U000e007f]"
_BIDI = r"[\u202a-\u202e\u2066-\u2069]"
_SELECTOR = r"\p{Variation_Selector}"
_ONE_KIND = regex.compile(
    rf"(?P<{Kind.TAG_CHARS}>{_TAG}+)"
    rf"|(?P<{Kind.BIDI_CONTROLS}>{_BIDI}+)"
    rf"|(?P<{Kind.VARIATION_SELECTORS}>{_SELECTOR}+)"
    rf"|(?P<{Kind.INVISIBLE_CHARS}>[^{_TAG}{_BIDI}{_SELECTOR}]+)",
    regex.VERSION1,
)
_INSIDE_CLUSTER = regex.compile(rf"(?<={INVISIBLE})|(?=\p{{M}}|\p{{Emoji_Modifier}}|{INVISIBLE})")


def find_invisible(text: str) -> Iterator[Finding]:
    if text.isascii():
        return
    for run in _RUN.finditer(text):
        if not _NEEDED.match(text, run.start()):
            for part in _ONE_KIND.finditer(text, *run.span()):
                yield Finding(Kind(str(part.lastgroup)), *part.span())


def cluster_start(text: str, index: int) -> int:
    """A cut at or shortly before `index` that parts no joiner or mark from its neighbours."""
    for cut in range(index, max(index - MAX_CLUSTER_CHARS, 0), -1):
        if not _INSIDE_CLUSTER.match(text, cut):
            return cut
    return index
