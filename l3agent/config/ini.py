"""Reads a config file with oslo.config's grammar, so that it means what it means to the stock agent.

A byte order mark is allowed. An error names the file, the line and the cause.
"""

import contextlib
import io
import re
from collections.abc import Collection, Iterator, Mapping

from oslo_config import cfg, iniparser

from l3agent.errors import ConfigError

Sections = dict[str, dict[str, list[str]]]

_SECTION = re.compile(r"\s*\[\s*([^\]]*?)\s*\]\s*(?:[#;].*)?")
_SETTING = re.compile(r"\s*([\w.-]+)\s*=(.*)")
_MAX_BYTES = 4 * 2**20
_OsloParser = cfg.ConfigParser


def _proper(section: str) -> str:
    return "DEFAULT" if section.strip().upper() == "DEFAULT" else section.strip()


def doubts(sections: Sections, options: Mapping[str, Collection[str]]) -> Iterator[str]:
    """The settings that neither agent sees. `options` has the known names, by their group in lower case."""

    def known_in(section: str) -> Collection[str]:
        return options.get(section.strip().lower(), ())

    for section, settings in sections.items():
        known = known_in(section)
        for name, values in settings.items():
            if name.lower() in known and section != _proper(section):
                yield f"[{section}] is ignored, with its {name}: write [{_proper(section)}], or remove it"
            elif name.lower() in known and name not in known:
                yield f"[{section}] {name} is ignored: write {name.lower()}, or remove it"
            for line in (line for value in values for line in value.split("\n")[1:]):
                header, setting = _SECTION.fullmatch(line), _SETTING.fullmatch(line)
                if setting and setting[1] in known:
                    what = setting[1]
                elif header and known_in(header[1]):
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
    sections: Sections = {}
    try:
        iniparser.BaseParser.parse(_OsloParser(path, sections), io.StringIO(data.decode("utf-8-sig"), None))
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error})", "save it as UTF-8") from None
    except iniparser.ParseError as error:
        # The line itself may hold a password.
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    return sections


class _Parser(cfg.ConfigParser):
    def parse(self) -> None:  # type: ignore[override]
        for section, settings in read(self.filename).items():
            self.new_section(section)
            for name, values in settings.items():
                for value in values:
                    self.assignment(name, [value])


@contextlib.contextmanager
def as_parser() -> Iterator[None]:
    """Meanwhile oslo.config gets its files from `read`. It has no other way to be given a parser."""
    before, cfg.ConfigParser = cfg.ConfigParser, _Parser  # type: ignore[misc]
    try:
        yield
    finally:
        cfg.ConfigParser = before  # type: ignore[misc]
