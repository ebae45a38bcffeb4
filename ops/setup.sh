# shellcheck shell=bash
# Set-up steps that the scripts beside this file share. Source it; it moves to the checkout's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

has_program() {
  local found
  for found in "$(command -v "$1")" "/usr/sbin/$1" /usr/lib/postgresql/*/bin/"$1" \
    /usr/pgsql-*/bin/"$1" {/opt/homebrew,/usr/local}/opt/postgresql*/bin/"$1"; do
    [ -x "$found" ] && return 0
  done
  return 1
}

# install_package APT DNF BREW [OTHER]: one package, by its name in each package manager.
install_package() {
  echo "Installing $1 from the system's package manager." >&2
  if [ "$(uname)" = Darwin ]; then
    brew install "$3"
  elif has_program apt-get; then
    [ -n "${apt_is_fresh:-}" ] || as_root apt-get update -qq
    apt_is_fresh=yes
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
  elif has_program dnf; then
    as_root dnf install -y "$2"
  elif has_program pacman; then
    as_root pacman -S --needed --noconfirm "${4:-$2}"
  elif has_program apk; then
    as_root apk add "${4:-$2}"
  elif has_program zypper; then
    as_root zypper --non-interactive install "$2"
  else
    echo "No known package manager here. Install $1, then run this again." >&2
    exit 1
  fi
}

# need PROGRAM APT DNF BREW [OTHER]
need() { has_program "$1" || install_package "${@:2}"; }

need_stores() {
  need initdb postgresql postgresql-server postgresql@17 postgresql
  has_program valkey-server || need redis-server redis-server redis redis
}

find_python() {
  local name
  for name in "${PYTHON:-python3}" python3.{14,13,12,11}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "Python 3.11 or later is needed. Install it, or name it in PYTHON." >&2
  return 1
}

# need_environment [EXTRA]: .venv with this checkout installed, redone when pyproject.toml changes.
need_environment() {
  local python stamp=".venv/installed-${1:-base}"
  if [ ! -x .venv/bin/pip ]; then
    python=$(find_python)
    # Debian and Ubuntu ship Python without the part that makes environments.
    "$python" -c 'import ensurepip' 2>/dev/null || install_package python3-venv python3-pip python
    "$python" -m venv .venv
  fi
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing Python packages into .venv." >&2
    PYTHONWARNINGS=ignore .venv/bin/pip install --quiet --disable-pip-version-check \
      --editable ".${1:+[$1]}" >&2
    cp pyproject.toml "$stamp"
  fi
}

# need_node_packages FOLDER: Node, and the packages of FOLDER, redone when its package.json changes.
need_node_packages() {
  local stamp="$1/node_modules/.installed"
  need node nodejs nodejs node nodejs
  need npm npm npm node npm
  if ! node -e 'process.exit(parseInt(process.versions.node) < 18 ? 1 : 0)'; then
    echo "Node 18 or later is needed, but this is $(node --version)." >&2
    return 1
  fi
  if ! cmp -s "$1/package.json" "$stamp"; then
    echo "Installing Node packages into $1/node_modules." >&2
    (cd "$1" && npm install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error) >&2
    cp "$1/package.json" "$stamp"
  fi
}

# The tests start the bridge hundreds of times, and PYTHONDONTWRITEBYTECODE may be set.
compile_source() { .venv/bin/python -m compileall -q src; }
