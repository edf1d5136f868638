#!/usr/bin/env python3
"""Starts the benchmark of frameworks. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from frameworks.command import main

    sys.exit(main())
