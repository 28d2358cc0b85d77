# Adds what sandboxes need to a Debian or Ubuntu image, and keeps the tools that it has.
set -eu

packages=
want() {
  package=$1
  shift
  "$@" >/dev/null 2>&1 || packages="$packages $package"
}
want bash command -v bash
want ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
want curl command -v curl
want git command -v git
want passwd command -v useradd
want procps command -v ps
want ripgrep command -v rg
want python3 python3 -c 'import asyncio'
want python3-pip python3 -m pip --version
want python3-venv python3 -c 'import ensurepip'
want python-is-python3 command -v python
if [ -n "$packages" ]; then
  apt-get update -o APT::Update::Error-Mode=any
  # shellcheck disable=SC2086
  apt-get install --yes --no-install-recommends $packages
  apt-get clean
  rm -rf /var/lib/apt/lists/*
fi

# A sandbox is thrown away, so there is no system Python to protect from `pip install`.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED

# Without bytecode, which some images strip, every supervisor would compile its imports.
python3 - <<'PYTHON'
import compileall, re, sysconfig
skipped = re.compile("/(site-packages|tests?|idlelib|lib2to3)/")
compileall.compile_dir(sysconfig.get_path("stdlib"), rx=skipped, quiet=2)
PYTHON

# Agents run commands in login shells, where Debian would replace the image's PATH.
# shellcheck disable=SC2016
sed -i -E 's/^(\s*)PATH="([^"$]*)"$/\1PATH="${PATH:-\2}"/' /etc/profile

if [ "$(id -u reeval 2>/dev/null)" != 10001 ]; then
  groupadd --non-unique --gid 10001 reeval
  useradd --non-unique --uid 10001 --gid reeval --no-log-init --create-home --shell /bin/bash reeval
fi
install -d -o reeval -g reeval /reeval/workspace
