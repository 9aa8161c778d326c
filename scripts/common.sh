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
