import codecs
import os
import traceback
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from policies.toml_file import BadFileError, parse
from sandbox_core.system.toml_files import MAX_FILE_BYTES, read_if_present


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid")

    host: str
    ports: tuple[int, ...] = ()


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    backend: Literal["auto", "qemu"] = "auto"
    pool_size: int = 2
    verbose: bool = False
    note: str = ""
    cache: Path | None = None
    rules: tuple[Rule, ...] = ()
    named: dict[str, Rule] = {}


SAMPLE = '# Café\nnote = """a\nb"""\ncache = "/var/cache"\npool_size = 7\n'
SAVED_FORMS = {
    "clean": lambda text: text.encode(),
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


def load_model(path, model):
    return parse(path, read_if_present(path)).validate(model)


def load(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_model(path, Config)


def complaint(path, content=None):
    with pytest.raises(BadFileError) as caught:
        load_model(path, Config) if content is None else load(path, content)
    assert str(caught.value).startswith(str(path))
    return str(caught.value).removeprefix(str(path)).lstrip(",: ")


@pytest.mark.parametrize("save", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_saved_forms_give_the_same_values_and_lines(path, save):
    assert load(path, save(SAMPLE)) == Config(note="a\nb", cache=Path("/var/cache"), pool_size=7)
    assert complaint(path, save(SAMPLE + "verbose = 1\n")).startswith("line 6: verbose: ")
    assert complaint(path, save(SAMPLE + "verbose =\n")).startswith("line 6: verbose: not valid")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\n# Caf\xe9\n", "line 2: not valid UTF-8. Save the file as UTF-8."),
        ("\n\n#".encode("utf-16")[:-1], "line 3: not valid UTF-8. Save the file as UTF-8."),
        (b"# one\rpool_size = 1\r", "line 1: a line ends in a bare CR. Save the file with LF"),
    ],
)
def test_other_encodings_are_refused_with_their_line(path, content, expected):
    assert load(path, "\n# Café\npool_size = 1").pool_size == 1
    assert complaint(path, content).startswith(expected)


@pytest.mark.parametrize(
    ("good", "bad", "key", "advice"),
    [
        ("pool_size = 4", "pool_sise = 4", "pool_sise", "unknown key. Did you mean pool_size?"),
        ("pool_size = 4", "POOL-SIZE = 4", "POOL-SIZE", "Did you mean pool_size?"),
        ("pool_size = 4", "zzz = 4", "zzz", "use one of: backend, cache, named, note, pool_size"),
        ("pool_size = 4", 'pool_size = "4"', "pool_size", "a whole number, without quotes."),
        ("pool_size = 4", "pool_size = 4.0", "pool_size", "cannot be a decimal number."),
        ("pool_size = 1", "pool_size = true", "pool_size", "cannot be true or false."),
        ("pool_size = 4", "pool_size = 4GB", "pool_size", "numbers without units"),
        ("verbose = true", "verbose = 1", "verbose", "Write true or false."),
        ("verbose = true", "verbose = True", "verbose", "true and false in lower case"),
        ('backend = "qemu"', 'backend = "xen"', "backend", "must be 'auto' or 'qemu'."),
        ('backend = "qemu"', "backend = qemu", "backend", "text in quotes"),
        ('backend = "qemu"', "backend = “qemu”", "backend", "LEFT DOUBLE QUOTATION MARK"),
        ('note = "a"', 'note =\u00a0"a"', "note", "unexpected NO-BREAK SPACE"),
    ],
)
def test_mistake_gets_its_line_key_and_remedy(path, good, bad, key, advice):
    assert load(path, f"# first\n{good}\n\n# last\n") != load(path, "cache = '/'")
    message = complaint(path, f"# first\n{bad}\n\n# last\n")
    assert message.startswith(f"line 2: {key}: ")
    assert advice in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('note = """\nverbose = 1\n[x\n"""\nverbose = 1', "line 5: verbose: "),
        ("# it's [ verbose = 1\nnote = '['\n'verbose' = 1", "line 3: verbose: "),
        ('[[rules]]\nhost = "example.com"\n[[rules]]\nhost = 1', "line 4: rules[1].host: "),
        ('[[rules]]\nhost = ""\nports = [\n1,\n"2",\n]', "line 5: rules[0].ports[1]: "),
        ("\n[[rules]]\nports = [1]", "line 2: rules[0].host: missing. Add this key."),
        ('[named.a]\nhots = ""', "line 2: named.a.hots: unknown key. Did you mean host?"),
        ('\nnamed."a.b" = { host = 1 }', 'line 2: named."a.b".host: '),
        ("verbose = 1\nbackend = 1", "line 2: backend: "),
        ('note = """a\n\n', "not valid TOML (Unterminated string (at end of document)). Finish"),
        ("[named.a]\nhost = ''\n[[rules]]\nhost = ''\n[named.b]\nhost = 1", "line 6: named.b.host"),
        ("note = ''\nnote = ''", "line 2: note: not valid TOML (Cannot overwrite a value). Give"),
        ("```toml\nnote = ''\n```", "line 1: unexpected backtick. Remove the Markdown fence"),
        ("note = ''\nnonsense", "line 2: not valid TOML"),
    ],
)
def test_line_is_found_in_any_layout(path, text, expected):
    assert complaint(path, text).startswith(expected)


def test_lists_and_tables_become_tuples_and_models(path):
    config = load(path, '[[rules]]\nhost = "example.com"\nports = [80, 443]')
    assert config.rules == (Rule(host="example.com", ports=(80, 443)),)


@pytest.mark.parametrize("line", ['pool_size = "{}"', 'backend = "{}"', 'x = "{}"', "note = {}"])
def test_values_stay_out_of_messages_and_tracebacks(path, line):
    secret = "hunter2"
    with pytest.raises(BadFileError) as caught:
        load(path, line.format(secret))
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_terminal_controls_in_a_key_are_escaped(path):
    assert complaint(path, r'"\u001b[2J" = 1').startswith(r'line 1: "\u001b[2J": unknown key.')


def test_size_is_limited(path):
    largest = b"pool_size = 9 #".ljust(MAX_FILE_BYTES, b"x")
    assert load(path, largest).pool_size == 9
    assert complaint(path, largest + b"x").startswith("larger than 256 KiB.")


@pytest.mark.parametrize(
    "value",
    ["9" * 5000, "0x" + "f" * 5000, "[" * 250 + "]" * 250, "[" * 5000 + "]" * 5000],
    ids=["decimal", "hex", "nested", "deeply nested"],
)
def test_values_beyond_the_parsers_are_refused(path, value):
    assert load(path, "pool_size = 0xff").pool_size == 255
    assert "too long or too deeply nested" in complaint(path, f"pool_size = {value}")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (os.mkfifo, "not a regular file."),
        (os.mkdir, "not a regular file."),
        (lambda path: path.symlink_to("gone"), "leads nowhere."),
        (lambda path: path.symlink_to(path), "cannot be read ("),
    ],
    ids=["fifo", "directory", "dangling link", "link loop"],
)
def test_only_a_regular_file_or_a_link_to_one_is_read(path, make, expected):
    make(path)
    assert expected in complaint(path)
    link = path.with_name("link.toml")
    link.symlink_to("real.toml")
    assert load(link, "pool_size = 3").pool_size == 3


FRAGMENTS = [*"[]{}=.,#'\"\\ \n\r\0é1", '"""', "'''", "[[", "]]", "rules", "note", "1979-05-27"]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_any_text_is_loaded_or_refused_with_a_line_in_it(text):
    try:
        parse(Path("config.toml"), text.encode()).validate(Config)
    except BadFileError as error:
        line = error.line
    else:
        return
    assert line is None or 1 <= line <= text.count("\n") + 1
