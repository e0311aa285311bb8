"""Config files as people really save them.

oslo.config refuses a byte order mark, does not find `[default]`, and takes an indented setting for the
second line of the one before it.
"""

import codecs
import re
from typing import NoReturn

from oslo_config import cfg, iniparser

from l3agent.config import options
from l3agent.errors import ConfigError

_SECTION = re.compile(r"\s*\[\s*([^\]]*?)\s*\]\s*(?:[#;].*)?")
_SETTING = re.compile(r"\s*([\w.-]+)\s*=(.*)")
_MAX_BYTES = 4 * 2**20


def _decode(path: str, data: bytes) -> str:
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES} bytes: it cannot be a config file")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error}): save it as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes: save it as UTF-8")
    return text


def _clean(line: str) -> str:
    if section := _SECTION.fullmatch(line):
        return "[DEFAULT]" if section[1].upper() == "DEFAULT" else f"[{section[1]}]"
    if setting := _SETTING.fullmatch(line):
        return f"{setting[1]} = {setting[2].strip()}"
    return line.strip() if line.lstrip().startswith(("#", ";")) else line


class TolerantParser(cfg.ConfigParser):
    def parse(self) -> None:  # type: ignore[override]
        try:
            with open(self.filename, "rb") as file:
                text = _decode(self.filename, file.read(_MAX_BYTES + 1))
        except IsADirectoryError:
            raise ConfigError(f"{self.filename} is a directory: use --config-dir") from None
        iniparser.BaseParser.parse(self, [_clean(line) for line in re.split(r"\r\n|\r|\n", text)])
        self._refuse_miscased_options()

    def _refuse_miscased_options(self) -> None:
        """The stock agent ignores them, so neither to obey nor to ignore them is safe."""
        known = {group.lower(): {opt.dest for opt in opts} for group, opts in options.list_opts()}
        for section, settings in self.sections.items():
            for name in settings:
                if name != name.lower() and name.lower() in known.get(section.lower(), ()):
                    raise ConfigError(
                        f"{self.filename}: [{section}] {name} is ignored: write {name.lower()}, or remove it"
                    )

    def parse_exc(self, msg: str, lineno: int, line: str | None = None) -> NoReturn:  # type: ignore[override]
        # The line may hold a password.
        raise ConfigError(f"{self.filename}, line {lineno}: {msg}")


def install() -> None:
    """oslo.config has no other way to choose its parser."""
    cfg.ConfigParser = TolerantParser  # type: ignore[misc]
