#!/usr/bin/env python3
"""Time a cold release build of some commits, back to back, and list the crates that take longest.

The dependencies are downloaded first, and that is not timed.
"""

import argparse
import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from measure import HERE, execute, print_header, print_row


def slowest_crates(report: Path) -> str:
    """From cargo's report, whose times overlap."""
    [units] = re.findall(r"const UNIT_DATA = (\[.*?\]);\n", report.read_text(), re.DOTALL)
    secs: Counter[str] = Counter()
    for unit in json.loads(units):
        secs[unit["name"]] += round(unit["duration"])
    return ", ".join(f"{name} {spent}" for name, spent in secs.most_common(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    print_header("Commit", "Build (s)", "Slowest crates (s)")
    for commit in parser.parse_args().commits:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            execute(["git", "-C", HERE.parent, "archive", "--output", folder / "source.tar", commit])
            shutil.unpack_archive(folder / "source.tar", folder)
            options = ["--locked", f"--manifest-path={folder / 'Cargo.toml'}"]
            execute(["cargo", "fetch", *options])
            target = {"CARGO_TARGET_DIR": str(folder / "target")}
            built = execute(["cargo", "build", "--release", "--timings", *options], target)
            print_row(commit, f"{built.secs:.0f}", slowest_crates(folder / "target/cargo-timings/cargo-timing.html"))


if __name__ == "__main__":
    main()
