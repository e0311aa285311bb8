"""Config files as people really save them.

A file that oslo.config can parse is left to it, and so means what it means to the stock agent. One that it
cannot parse, for a byte order mark or stray spaces, is tidied first.
"""

import codecs
import contextlib
import functools
import re
from collections.abc import Iterator

from oslo_config import cfg, iniparser

from l3agent.config import options
from l3agent.errors import ConfigError

Sections = dict[str, dict[str, list[str]]]

_SECTION = re.compile(r"\s*\[\s*([^\]]*?)\s*\]\s*(?:[#;].*)?")
_SETTING = re.compile(r"\s*([\w.-]+)\s*=(.*)")
_MAX_BYTES = 4 * 2**20
# Of the libraries' options in [DEFAULT], those that every deployment depends on.
_OF_LIBRARIES = {"transport_url", "control_exchange", "debug", "log_file", "log_dir", "use_journal"}
_OsloParser = cfg.ConfigParser


@functools.cache
def _known(section: str) -> frozenset[str]:
    group = section.strip().lower()
    ours = {opt.dest for name, opts in options.list_opts() if name.lower() == group for opt in opts}
    return frozenset(ours | _OF_LIBRARIES if group == "default" else ours)


def _proper(section: str) -> str:
    return "DEFAULT" if section.strip().upper() == "DEFAULT" else section.strip()


def _split(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def _decode(path: str, data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error})", "save it as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes", "save it as UTF-8")
    return text


def _tidy(lines: list[str]) -> Iterator[str]:
    """Only what continues a value stays indented."""
    section, unfinished, depth = "", False, 0
    for line in lines:
        text, indent = line.strip(), len(line) - len(line.lstrip())
        header, setting = _SECTION.fullmatch(line), _SETTING.fullmatch(line)
        if header:
            section = _proper(header[1])
            text = f"[{section}]"
        elif setting and unfinished and indent > depth and setting[1].lower() not in _known(section):
            text = f" {text}"
        elif setting:
            depth = indent
        elif text and not text.startswith(("#", ";")):
            # `name: value` is a setting too.
            text = f" {text}" if indent > depth else text
        unfinished = text.endswith((",", "=")) and not text.startswith(("#", ";"))
        yield text


def _parse(path: str, lines: list[str]) -> Sections:
    sections: Sections = {}
    iniparser.BaseParser.parse(_OsloParser(path, sections), lines)
    return sections


def _doubts(sections: Sections) -> Iterator[str]:
    """Settings that the stock agent does not see, so that neither to obey nor to ignore them is safe."""
    for section, settings in sections.items():
        known = _known(section)
        for name, values in settings.items():
            if name.lower() in known and section != _proper(section):
                yield f"[{section}] is ignored, with its {name}: write [{_proper(section)}], or remove it"
            elif name.lower() in known and name not in known:
                yield f"[{section}] {name} is ignored: write {name.lower()}, or remove it"
            for line in (line for value in values for line in value.split("\n")[1:]):
                header, setting = _SECTION.fullmatch(line), _SETTING.fullmatch(line)
                if setting and setting[1] in known:
                    what = setting[1]
                elif header and _known(header[1]):
                    what = f"[{header[1]}]"
                elif name in known and line.startswith(("#", ";")):
                    what = "a comment"
                else:
                    continue
                yield f"[{section}] {name} takes in the next line, as {what} is indented: remove the indent"


def read(path: str) -> Sections:
    """Each option's values, by section as it is written."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except IsADirectoryError:
        raise ConfigError(f"{path} is a directory", "use --config-dir") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES} bytes: it cannot be a config file")
    try:
        sections = _parse(path, _split(data.decode()))
    except (UnicodeError, iniparser.ParseError):
        try:
            sections = _parse(path, list(_tidy(_split(_decode(path, data)))))
        except iniparser.ParseError as error:
            # The line itself may hold a password.
            raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    for doubt in _doubts(sections):
        raise ConfigError(f"{path}: {doubt}")
    return sections


class _Parser(cfg.ConfigParser):
    def parse(self) -> None:  # type: ignore[override]
        for section, settings in read(self.filename).items():
            self.new_section(section)
            for name, values in settings.items():
                for value in values:
                    self.assignment(name, [value])


@contextlib.contextmanager
def tolerant() -> Iterator[None]:
    """Meanwhile oslo.config gets its files from `read`. It has no other way to be given a parser."""
    before, cfg.ConfigParser = cfg.ConfigParser, _Parser  # type: ignore[misc]
    try:
        yield
    finally:
        cfg.ConfigParser = before  # type: ignore[misc]
