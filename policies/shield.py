"""The filter between a hostile guest's raw output and a person's terminal.

It is an allowlist. Only whole, known sequences are written and no other ESC ever is, so the
terminal is never left inside a sequence, and what is dropped cannot join its neighbours into one.

Names are those of https://invisible-island.net/xterm/ctlseqs/ctlseqs.html.
"""

import codecs
import copy
import re

# Between the introducer and the final character. Any excess is shown as plain text.
MAX_PARAMETER_CHARS = 128
# The most that one control string can swallow. Any excess is shown as plain text.
MAX_STRING_CHARS = 8192
_MAX_TAB_COLUMN = 512

_CONTROL = re.compile(r"[\x00-\x06\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_SEQUENCE = re.compile(
    r"\x1b(?:(?P<string>[]PX^_])"
    rf"|\[[ -?]{{0,{MAX_PARAMETER_CHARS}}}(?P<csi_final>[@-~])?"
    rf"|[ -/]{{0,{MAX_PARAMETER_CHARS}}}(?P<final>[0-~])?)"
)
# Any ESC ends a string, so ST needs no rule: it is dropped as an unknown sequence.
_STRING_END = re.compile(r"[\x18\x1a\x1b\x9c]")
_OSC_END = re.compile(r"[\x07\x18\x1a\x1b\x9c]")

# Four digits span any screen, and bound the work that one sequence can ask of the terminal.
_COUNT = "[0-9]{0,4}"
_WITHIN_LINE = re.compile(rf"\x1b\[(?:{_COUNT}[CDG`a]|[012]?K)")
_WITHIN_SCREEN = re.compile(
    r"[\x0b\x0c\x0e\x0f]|\x1b[78DEHM=>]|\x1b[()][0B]"
    rf"|\x1b\[(?:{_COUNT}[@A-GILMPSTXZ`abde]|{_COUNT}(?:;{_COUNT})?[Hfr]"
    r"|[012]?[JK]|[03]?g|4[hl]|[su]|[0-6]? q|6n)"
)

_REGION = re.compile(rf"\x1b\[({_COUNT});?({_COUNT})r")

_SGR = re.compile(r"\x1b\[([0-9:;]*)m")
# An extended colour is one attribute with its arguments: the 8 in `38;5;8` does not conceal.
# A malformed one takes the rest with it, since terminals disagree on where it ends.
_ATTRIBUTE = re.compile(r"(0*[345]8;(?:5;[0-9]*;|2;(?:[0-9]*;){3}|.*)|[^;]*;)")
# Leaves out conceal, fonts (which remap characters on the Linux console), and `58;...` (whose
# arguments a terminal without underline colours would obey as attributes).
_SAFE_ATTRIBUTE = re.compile(
    r"0*(?:[1-79]?|2[1-9]|[34][0-79]|5[359]|(?:9|10)[0-7]|4:[0-5]"
    r"|[34]8;(?:5|2(?:;[0-9]{0,3}){2});[0-9]{0,3}|[345]8:[25](?::[0-9]{0,3}){1,4});"
)

_PRIVATE_MODES = re.compile(r"\x1b\[\?([0-9;]+)([hl])")
_LINE_MODES = frozenset({25})
_ALTERNATE_SCREENS = (47, 1047, 1049)
_SCREEN_MODES = frozenset(
    {1, 66}  # Application cursor keys and keypad.
    | {5, 7, 12, 25}  # Reverse video (the visual bell), wrap, cursor blink and visibility.
    | {9, 1000, 1002, 1003, 1005, 1006, 1015}  # Mouse.
    | {1004, 2004, 2026}  # Focus, bracketed paste, synchronized output.
    | {1048, *_ALTERNATE_SCREENS}
)
_MODES_SET_BY_DEFAULT = (7, 25)

# A setting is known by the sequence that resets it.
_RESET_ATTRIBUTES = "\x1b[0m"
_SET_ATTRIBUTES = "\x1b[1m"  # It stands for any of them.
_RESET_CURSOR_STYLE = "\x1b[0 q"
_RESET_REGION = "\x1b[r"
_RESET_TABS = "\x1b[3g" + "".join(f"\x1b[{n}G\x1bH" for n in range(9, _MAX_TAB_COLUMN, 8))
_RESETS = {
    _SET_ATTRIBUTES: _RESET_ATTRIBUTES,
    "\x0e": "\x0f",
    "\x1b(0": "\x1b(B",
    "\x1b)0": "\x1b)B",
    "\x1b=": "\x1b>",
    "\x1b[4h": "\x1b[4l",
    **dict.fromkeys(("\x1bH", "\x1b[g", "\x1b[0g", "\x1b[3g"), _RESET_TABS),
    **{f"\x1b[{style} q": _RESET_CURSOR_STYLE for style in range(1, 7)},
    **{f"\x1b[?{n}l": f"\x1b[?{n}h" for n in _MODES_SET_BY_DEFAULT},
    **{f"\x1b[?{n}h": f"\x1b[?{n}l" for n in _SCREEN_MODES - {1048, *_MODES_SET_BY_DEFAULT}},
}
_SAVES_CURSOR = ("\x1b7", "\x1b[s", "\x1b[?1048h", "\x1b[?1049h")
_RESTORES_CURSOR = ("\x1b8", "\x1b[u", "\x1b[?1048l", "\x1b[?1049l")
_SAVED_WITH_CURSOR = frozenset({_RESET_ATTRIBUTES, "\x0f", "\x1b(B", "\x1b)B", "\x1b[?7h"})


class Shield:
    """Filters one stream. The output does not depend on how the input is cut into chunks.

    Without `full_screen` the guest cannot reach an earlier line or make the terminal send anything.
    """

    def __init__(self, *, full_screen: bool) -> None:
        self._allowed = _WITHIN_SCREEN if full_screen else _WITHIN_LINE
        self._modes = _SCREEN_MODES if full_screen else _LINE_MODES
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished_sequence = ""
        self._string_end = _STRING_END
        self._string_left_chars = 0
        self._changes = _Changes()
        self.last_row: int | None = None
        """If set, the rows below it never scroll."""

    def feed(self, data: bytes) -> bytes:
        """What is safe to write now. An incomplete sequence or character is held back."""
        text = self._unfinished_sequence + self._decoder.decode(data)
        self._unfinished_sequence = ""
        output: list[str] = []
        position = self._skip_string(text, 0)
        while control := _CONTROL.search(text, position):
            output.append(text[position : control.start()])
            token = _SEQUENCE.match(text, control.start()) or control
            position = token.end()
            if token.lastgroup == "string":
                self._string_end = _OSC_END if token["string"] == "]" else _STRING_END
                self._string_left_chars = MAX_STRING_CHARS
                position = self._skip_string(text, position)
            elif token is not control and token.lastgroup is None and position == len(text):
                self._unfinished_sequence = token[0]
            else:
                output.append(self._admit(token[0]))
        output.append(text[position:])
        return "".join(output).encode()

    def finish(self) -> bytes:
        """What resets the settings that the guest left changed. Anything held back is discarded.

        The terminal is never asked about its settings, so they are taken to have been the defaults.
        """
        self._decoder.reset()
        self._unfinished_sequence = ""
        self._string_left_chars = 0
        changes, self._changes = self._changes, _Changes()
        return changes.undo().encode()

    def interlude(self) -> tuple[bytes, bytes]:
        """What resets the guest's settings for a while, and what then sets its modes again."""
        return copy.deepcopy(self._changes).undo().encode(), self._changes.redo().encode()

    def _skip_string(self, text: str, start: int) -> int:
        stop = min(len(text), start + self._string_left_chars)
        if end := self._string_end.search(text, start, stop):
            self._string_left_chars = 0
            return end.start() if end[0] == "\x1b" else end.end()
        self._string_left_chars -= stop - start
        return stop

    def _admit(self, control: str) -> str:
        if sgr := _SGR.fullmatch(control):
            return self._admit_attributes(sgr[1])
        if modes := _PRIVATE_MODES.fullmatch(control):
            return self._admit_modes(modes[1], modes[2])
        if self._allowed.fullmatch(control):
            if self.last_row and (region := _REGION.fullmatch(control)):
                bottom = min(int(region[2] or 0) or self.last_row, self.last_row)
                control = f"\x1b[{region[1] or 1};{bottom}r"
            self._changes.note(control)
            return control
        return ""

    def _admit_attributes(self, parameters: str) -> str:
        kept = list(filter(_SAFE_ATTRIBUTE.fullmatch, _ATTRIBUTE.findall(parameters + ";")))
        if not kept:
            return ""
        self._changes.note(_SET_ATTRIBUTES if kept[-1].strip("0;") else _RESET_ATTRIBUTES)
        return f"\x1b[{''.join(kept)[:-1]}m"

    def _admit_modes(self, parameters: str, final: str) -> str:
        kept = [str(int(n)) for n in parameters.split(";") if n and int(n) in self._modes]
        for mode in kept:
            self._changes.note(f"\x1b[?{mode}{final}")
        return f"\x1b[?{';'.join(kept)}{final}" if kept else ""


class _Changes:
    """The settings that may differ from their defaults. A needless reset is the safe mistake."""

    def __init__(self) -> None:
        self._owed: set[str] = set()
        # Never shrinks: terminals differ in how many saved cursors they keep.
        self._saved: set[str] = set()

    def note(self, control: str) -> None:
        self._owed.discard(control)
        if control in _RESETS:
            self._owed.add(_RESETS[control])
        elif control.endswith("r") and control != _RESET_REGION:
            self._owed.add(_RESET_REGION)
        if control in _SAVES_CURSOR:
            self._saved |= self._owed & _SAVED_WITH_CURSOR
        elif control in _RESTORES_CURSOR:
            self._owed |= self._saved

    def redo(self) -> str:
        modes = (each for each in _RESETS if each.startswith(("\x1b[?", "\x1b=")))
        return "".join(each for each in modes if _RESETS[each] in self._owed)

    def undo(self) -> str:
        # Leaving the alternate screen restores a saved cursor, so it precedes the other resets.
        leaving = [reset for n in _ALTERNATE_SCREENS if (reset := f"\x1b[?{n}l") in self._owed]
        for reset in leaving:
            self.note(reset)
        moving = self._owed & {_RESET_REGION, _RESET_TABS}
        in_place = ["\x1b7", *sorted(moving), "\x1b8"] if moving else []
        return "".join([*leaving, *in_place, *sorted(self._owed - moving)])
