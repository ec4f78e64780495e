"""Writes tests/storage/data/torch-X.Y.log.gz: the log of job.py on the installed torch.

Run it with the Python of each torch version. It needs only torch. The log is whole and real,
except that this machine's folders are renamed and the payloads' checksums follow.
"""

import gzip
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

DATA = Path(__file__).parent.parent / "tests" / "storage" / "data"

# Runs the job under a made-up path, since torch also writes cut pieces of paths.
LAUNCHER = """
import linecache, sys
text, name = sys.stdin.read(), "/project/job.py"
linecache.cache[name] = (len(text), None, text.splitlines(True), name)
exec(compile(text, name, "exec"))
"""


def with_new_checksum(record: re.Match[str]) -> str:
    payload = record[2].replace("\n\t", "\n")[1:]
    digest = hashlib.md5(payload.encode(), usedforsecurity=False).hexdigest()
    return f'{record[1]}{digest}"}}{record[2]}'


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [sys.executable, "-X", "utf8", "-c", LAUNCHER, "inductor"],
            input=(DATA / "job.py").read_bytes(),
            env={
                "PATH": os.defpath,
                "TORCH_TRACE": f"{scratch}/trace",
                "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache",
                "TMPDIR": scratch,
            },
            cwd=scratch,
            check=True,
            capture_output=True,
        )
        (log,) = Path(scratch, "trace").iterdir()
        text = log.read_text(encoding="utf-8")
    for folder, name in ((scratch, "/scratch"), (sys.prefix, "/venv"), (sys.base_prefix, "/usr")):
        text = text.replace(folder, name)
    text = re.sub(r'("has_payload": ")\w{32}"\}((?:\n\t.*)+)', with_new_checksum, text)
    release = ".".join(version("torch").split(".")[:2])
    (DATA / f"torch-{release}.log.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
