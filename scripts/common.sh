# Sourced by the other scripts.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
build=$root/build/release
# Dated when the last successful build began.
built=$build/built
library_packages=(libfmt-dev libhwy-dev nlohmann-json3-dev)
export PATH=$venv/bin:$PATH

# Installs those of the Debian packages that are missing. Where it cannot, it names them and goes
# on, since their contents may have come another way.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "Without apt, these packages' equivalents must be installed by hand: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}" ||
    echo "Going on without them. If that fails, have these installed: ${missing[*]}" >&2
}

# Runs a command under a heading, and says how long it took. A failure ends the script.
stage() {
  local name=$1 began=$SECONDS
  printf '\n== %s\n' "$name"
  "${@:2}"
  echo "== $name: $((SECONDS - began)) s"
}

make_venv() {
  [[ -x $venv/bin/pip ]] && return
  local python=${PYTHON:-python3}
  install_packages python3-venv
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "longtune needs Python 3.11 or later. Name one: PYTHON=python3.12 scripts/setup" >&2
    exit 4
  fi
  "$python" -m venv "$venv"
  # Debian 12's own pip passes over wheels whose names an index spells differently.
  "$venv/bin/python" -m pip install --quiet 'pip>=23.2'
  hash -r
}

# Installs the requirements that a Python expression lists. It may use `pyproject`, and `test` for
# the tests' requirements.
install_requirements() {
  local requirements
  requirements=$(cd "$root" && python -c "import importlib, tomllib
pyproject = tomllib.load(open('pyproject.toml', 'rb'))
test = pyproject['project']['optional-dependencies']['test']
print(*$1, sep='\n')")
  [[ -z $requirements ]] || python -m pip install --quiet --requirement /dev/stdin <<<"$requirements"
}
