"""Runs every benchmark, or the named ones: `python -m benchmarks [NAME ...]`."""

import argparse
import subprocess
import sys

NAMES = (
    "cost",
    "overhead",
    "profiles",
    "fixes",
    "checks",
    "tuning",
    "layout",
    "steps",
    "caches",
    "fusion",
    "linker",
    "models",
    "logs",
    "tutorials",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
for name in names:
    print(f"\n== {name}", flush=True)
    # A process each, so that one's caches and heap do not weigh on the next.
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
