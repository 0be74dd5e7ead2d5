"""Makes text from a checked program safe to show: its paths, its messages and its output."""

from __future__ import annotations

import re

_LONGEST_LINE = 1000
# Control characters, line and direction marks, and what XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
_TERMINAL_CODES = re.compile("\x1b\\[[0-9;?]*[A-Za-z]")

_LINE_START = r"^(?:\[rank\d+\]: )?"  # torch.distributed puts this before each line of a traceback
_OUR_FILE = r"(?:.*/(?:npu_emu/|npu_emu_plugins/|contextlib\.py)|<frozen )"
_OUR_FRAME = re.compile(rf'{_LINE_START}  File "{_OUR_FILE}.*\n(?:{_LINE_START}    .*\n)*', re.MULTILINE)
_CARETS = re.compile(rf"{_LINE_START} +[~^]+\n", re.MULTILINE)
_TORCHRUN_SUMMARY = re.compile(
    r"(\] failed \(exitcode: [^\n]*\n)Traceback .*?ChildFailedError: ?\n=+\n.*?\n=+\n", re.DOTALL
)


def encodable(text: str) -> str:
    """The text, with the bytes of a path that were not UTF-8 written as `\\xff`."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """The text as one line that cannot control a terminal or break a file's syntax."""
    shown = _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), encodable(text))
    return shown if len(shown) <= _LONGEST_LINE else f"{shown[:_LONGEST_LINE]}..."


def printable_lines(text: str) -> list[str]:
    return [printable(line.rstrip().expandtabs(4)) for line in text.split("\n") if line.strip()]


def last_lines(output: str, count: int) -> list[str]:
    """As a terminal would have left them: without colours, and with only the last state of a progress bar."""
    final = (line.rstrip("\r").rpartition("\r")[2] for line in _TERMINAL_CODES.sub("", output).split("\n"))
    return printable_lines("\n".join(final))[-count:]


def ending(output: str, count: int) -> list[str]:
    """The last lines, without what would push the user's frames out of sight: ours, carets and torchrun's summary."""
    output = _TORCHRUN_SUMMARY.sub(r"\1", output)
    return last_lines(_CARETS.sub("", _OUR_FRAME.sub("", output)), count)
