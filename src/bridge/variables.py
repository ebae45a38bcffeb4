"""Reads an environment variable, or the file that `NAME_FILE` names in its place."""

import codecs
import os

FILE_SUFFIX = "_FILE"
LONGEST_FILE = 64 * 1024


class BadVariable(Exception):
    """Names the variable and the cause. It never quotes a value or a file's content."""


def read_variable(name: str, *, is_path: bool = False) -> str:
    """Return "" if neither form is set. With `is_path`, both forms are the path itself."""
    text, path = os.environ.get(name, ""), file_of(name)
    if not path:
        return text
    if text.strip():
        raise BadVariable(f"{name} and {name}{FILE_SUFFIX} are both set; unset one of them")
    if is_path:
        return path
    try:
        return _read_line(path)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeError:
        cause = "is not UTF-8 text"
    except ValueError as error:
        cause = str(error)
    # What is not an absolute path may be the secret itself, put into the wrong variable.
    file = f"{path!r}, which" if os.path.isabs(path) else "a file that"
    raise BadVariable(f"{name}{FILE_SUFFIX} names {file} {cause}")


def file_of(name: str) -> str:
    return os.path.expanduser(os.environ.get(name + FILE_SUFFIX, "").strip())


def _read_line(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(LONGEST_FILE + 1)
    if len(data) > LONGEST_FILE:
        raise ValueError(f"is larger than {LONGEST_FILE // 1024} KiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell writes it.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig").strip()
    if not text:
        raise ValueError("is empty")
    if any(character in text for character in "\r\n\0"):
        raise ValueError("must hold only the value, on one line")
    return text
