"""The shell commands of the manual."""

import re
import shlex

import pytest
from pages import blocks


def commands():
    """Where each is, and its text without the comment."""
    for block in blocks("sh"):
        for found in re.finditer(r"(?:.*\\\n)*.+", block.text):
            line = block.line + block.text.count("\n", 0, found.start())
            if text := re.sub(r"(^|\s+)# .*", "", found[0].replace("\\\n", "")):
                yield f"{block.page}:{line}", text


def words_of(command):
    return shlex.split(re.sub(r"^(\w+=\S+ )*", "", command))


def cases(pattern):
    return [
        pytest.param(command, id=place)
        for place, command in commands()
        if re.match(pattern, shlex.join(words_of(command)))
    ]
