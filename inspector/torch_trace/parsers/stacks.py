"""Printed Python tracebacks."""

import re

_FRAME = re.compile(r'^\s*File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)


def frames(text: str) -> list[tuple[str, int]]:
    """The file and line of each frame, outermost first."""
    return [(file, int(line)) for file, line, _ in _FRAME.findall(text)]


def function_names(text: str) -> list[str]:
    return [plain_function(name) for _, _, name in _FRAME.findall(text)]


def quoted_code(text: str, file: str, line: int) -> str:
    """The line of code that a traceback quotes under a frame."""
    quoted = re.search(rf'File "{re.escape(file)}", line {line}, in .+\n {{4}}(.*)', text)
    return quoted[1].strip() if quoted else ""


def marked_code(text: str, file: str, line: int) -> str:
    """The part of a quoted line that the traceback underlines. All of it, if none is."""
    frame = rf'File "{re.escape(file)}", line {line}, in .+\n'
    quoted = re.findall(rf"{frame}(.*)(?:\n( +)([~^]+)$)?", text, re.MULTILINE)
    code, indent, marks = quoted[-1] if quoted else ("", "", "")
    part = code[len(indent) :][: len(marks) or None].strip(" :")
    # Torch underlines a call together with the bracket of the call around it.
    while marks and part.endswith(")") and part.count(")") > part.count("("):
        part = part[:-1]
    return part


def plain_function(name: str) -> str:
    """The user's function behind the name of a frame that resumes after a graph break."""
    while resumed := re.fullmatch(r"torch_dynamo_resume_in_(.+)_at_\d+", name):
        name = resumed[1]
    return name


def resumed_name(function: str, code_name: str) -> str:
    """What to call a frame of `function`, which may be one that resumes it after a break."""
    resumes = plain_function(code_name) != code_name
    return f"{function} after line {code_name.rpartition('_')[2]}" if resumes else function
