#!/usr/bin/env bash
# Installs the project from a wheel or from this checkout's git URL, then runs the quickstart
# outside the checkout with no `dot` on PATH. Dependencies come from the active environment.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

case ${1:-} in
  wheel)
    # The wheel is built from the sdist, so a file that the sdist lacks is missed here.
    python -m build --outdir "$scratch/dist" "$checkout" >/dev/null
    twine check --strict "$scratch"/dist/*
    source=$(echo "$scratch"/dist/*.whl) ;;
  git) source="git+file://$checkout" ;;
  *) echo "usage: scripts/check_install.sh wheel | git" >&2; exit 2 ;;
esac
python -m pip install --quiet --no-deps --target "$scratch/site" "$source"

mkdir "$scratch/bin"
for program in g++ c++ gcc cc as ld sh openssl; do  # What inductor runs.
  if found=$(command -v "$program"); then ln -s "$found" "$scratch/bin/"; fi
done
cp "$checkout"/notebooks/{01_quickstart.ipynb,conftest.py} "$scratch"
python=$(command -v python)
cd "$scratch"
export PYTHONPATH=$scratch/site
PATH=$scratch/bin "$python" -c "import inspector, os; assert inspector.__file__.startswith(os.environ['PYTHONPATH'])"
PATH=$scratch/bin "$python" -m pytest -q --nbval --nbval-current-env 01_quickstart.ipynb
