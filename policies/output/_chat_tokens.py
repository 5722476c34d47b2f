"""Spellings with which chat templates and agent harnesses mark a change of speaker.

Only the opening bracket is escaped. That is enough to change how the text is tokenized, it keeps a
tokenizer's source readable, and it can be undone. No pattern admits a backslash, so an escape
never completes a match.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain

from policies.output._report import Finding, Kind

MAX_NAME_CHARS = 64
MAX_PADDING_CHARS = 8
REACH_CHARS = 3 * (MAX_NAME_CHARS + MAX_PADDING_CHARS)

# Letterlike, enclosed, small, full-width and mathematical forms: some tokenizers normalize them.
_COMPATIBLE = ((0x2100, 0x214F), (0x24B6, 0x24E9), (0xFE50, 0xFF5E), (0x1D400, 0x1D7FF))
# One character for one, so that a position in the folded copy holds in the original.
_TO_ASCII = {
    code: folded
    for code in chain.from_iterable(range(first, last + 1) for first, last in _COMPATIBLE)
    if len(folded := unicodedata.normalize("NFKC", chr(code))) == 1 and folded.isascii()
}
_BRACKET = re.compile(r"[<\[\ufe64\uff1c\uff3b]")

_NAME = rf"[\w\u2581.:/-]{{2,{MAX_NAME_CHARS}}}+"
_PAD = rf"[ \t]{{0,{MAX_PADDING_CHARS}}}+"
# Not `user`, `s` or `output`: usage texts and HTML are full of them.
_TAGS = (
    "system(?:[_-](?:reminder|prompt|message|instructions?))?|assistant|human|think(?:ing)?"
    "|(?:developer|user)[_-](?:prompt|message|query|instructions?)"
    "|(?:tool|function)[_-](?:calls?|use|results?|responses?|outputs?)"
    f"|(?:start|end)_of_(?:turn|image)|im_(?:start|end)|bos|eos|antml:{_NAME}"
)
# Words only, since `i<tool_calls && n>0` is code. `<human readable>` is from a usage text.
_BARE_ATTRIBUTES = rf"(?<!human)[ \t]{_PAD}\w[\w \t-]{{0,{MAX_NAME_CHARS}}}+"
_NOT_A_TYPE = r"(?!(?<=[A-Za-z]<)[A-Z][a-z])"  # As `List<System>` is.
_AFTER_ANGLE = (
    rf"/?\|\|?{_NAME}(?:\||>)",  # ChatML, Llama 3, Harmony, DeepSeek.
    rf"{_NAME}\|>",
    rf"\|{_PAD}(?i:im_start|im_end|endoftext|system|assistant){_PAD}\|>",
    r"</?SYS>>",
    rf"{_NOT_A_TYPE}{_PAD}/?{_PAD}(?i:{_TAGS})(?:{_PAD}/?>|[ \t]{_PAD}{_NAME}=)",
    # The next line is never seen, so a tag that is open at the end of this one counts as closed.
    rf"{_NOT_A_TYPE}/?(?i:{_TAGS})(?:{_BARE_ATTRIBUTES}=?+)?+(?:(?<==)(?!=)|{_PAD}(?:/?>|\r?\n))",
    # A name with a hyphen is no variable or type, so what follows it does not matter.
    rf"{_PAD}/?{_PAD}(?=[A-Za-z]{{1,{MAX_NAME_CHARS}}}+-)(?i:{_TAGS})[\s>]",
)
# In capitals only: `table[inst]` is code.
_AFTER_SQUARE = r"/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_(?:CALLS|RESULTS|CONTENT)|gMASK)\]"
_TOKEN = re.compile(rf"<(?={'|'.join(_AFTER_ANGLE)})|\[(?={_AFTER_SQUARE})")


def find_chat_tokens(text: str) -> Iterator[Finding]:
    if _BRACKET.search(text):
        for bracket in _TOKEN.finditer(text if text.isascii() else text.translate(_TO_ASCII)):
            yield Finding(Kind.CHAT_TOKENS, *bracket.span())
