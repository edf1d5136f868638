"""The CMake project that the manual shows."""

import re

from pages import blocks

FIND = re.compile(r"^find_package\(millpond.*", re.M)


def write_project(folder, block=None):
    """A block that is no whole project stands in place of that one's `find_package`."""
    (whole,) = (each for each in blocks("cmake") if "project(" in each.text)
    text = whole.text if block in (None, whole) else FIND.sub(lambda _: block.text, whole.text)
    (folder / "CMakeLists.txt").write_text(text)
    (folder / "main.cpp").write_text("int main() {}\n")
