"""No block of the manual escapes the tests, and all that a page points to exists."""

import re

import pytest
from pages import LANGUAGES, PAGES, ROOT, parse

each_page = pytest.mark.parametrize("name", PAGES)


@each_page
def test_every_block_is_of_a_kind_that_is_checked(name):
    page = PAGES[name]
    assert [str(each) for each in page.blocks if each.language not in LANGUAGES] == []
    assert re.findall(r"\n\n(?: {4}|\t).*|<pre\b", page.prose) == [], "code without a fence"


@each_page
def test_links_and_anchors_resolve(name):
    prose = re.sub(r"`[^`]*`", "", PAGES[name].prose)
    targets = re.findall(
        r"(?:\]\(|^\[[^\]]+\]: +|\b(?:src|srcset|href)=\")([^\s)\"]+)", prose, re.M
    )
    broken = []
    for target in targets:
        if re.match(r"[a-z]+:", target):
            continue
        file, _, anchor = target.partition("#")
        path = ((ROOT / name).parent / file).resolve() if file else ROOT / name
        if not path.exists() or (
            anchor and anchor not in PAGES[str(path.relative_to(ROOT))].anchors
        ):
            broken.append(target)
    assert broken == []


@each_page
def test_named_files_of_the_repository_exist(name):
    folders = "bench|cli|cmake|docs|examples|python|requirements|scripts|simulator|src|tests"
    paths = re.findall(rf"`(?:python3? )?((?:{folders})/[\w./-]*)[ `]", PAGES[name].prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("markdown", "language", "text"),
    [
        ("```\na\n```\n", "", "a\n"),
        ("~~~ rust\na\n~~~\n", "rust", "a\n"),
        ("- item\n\n  ```sh\n  a\n\n    b\n  ```\n", "sh", "a\n\n  b\n"),
        ("1. ```sh\n   a\n   ```\n", "sh", "a\n"),
        ("> ```sh\n> a\n> ```\n", "sh", "a\n"),
        ("````md\n```sh\n```\n````\n", "md", "```sh\n```\n"),
    ],
)
def test_reader_finds_every_form_of_fence(markdown, language, text):
    assert [(each.language, each.text) for each in parse("", markdown).blocks] == [(language, text)]
