# Set-up steps that tools/demo and tools/test share. Source it in the checkout's top directory.

fail() {
  echo "${0##*/}: $*" >&2
  exit 2
}

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  else
    command -v sudo >/dev/null || fail "this step needs root, and sudo is missing: run $0 as root"
    sudo --preserve-env "$@"
  fi
}

installed_packages() {
  dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u
}

# The packages of bindep.txt that have no profile or one of those given.
packages_of() {
  local profiles
  profiles=$(IFS='|' && echo "$*")
  sed -nE "s/^([a-z][^ ]*) \[platform:dpkg(\]|.* ($profiles)[] ]).*/\1/p" bindep.txt | sort -u
}

# Install the packages of these profiles. Their services stay off.
install_packages() {
  local wanted before missing
  wanted=$(packages_of "$@")
  if ! command -v apt-get >/dev/null; then
    echo "This is neither Debian nor Ubuntu. Going on as if the like of these were installed:" $wanted >&2
    return
  fi
  before=$(installed_packages)
  missing=$(comm -23 <(echo "$wanted") <(echo "$before"))
  [ -n "$missing" ] || return 0
  echo "Installing" $missing
  as_root sh -ec '
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
      trap "rm $policy" EXIT
      trap "exit 130" HUP INT TERM
      printf "#!/bin/sh\nexit 101\n" >$policy
      chmod +x $policy
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
  ' sh $missing || fail "apt-get could not install" $missing
  if [ -d /run/systemd/system ]; then
    comm -13 <(echo "$before") <(installed_packages) | xargs -r dpkg --listfiles |
      sed -nE 's#^(/usr)?/lib/systemd/system/([^/@]+\.(service|socket))$#\2#p' |
      while read -r unit; do as_root systemctl disable --quiet "$unit" || true; done
  fi
}

# Make a virtual environment and give pip the other arguments, unless that was done for the same versions.
install_venv() {
  local venv=$1 stamp python
  shift
  stamp=$({ echo "$PWD $*" && cat constraints.txt pyproject.toml; } | sha256sum)
  [ "$stamp" != "$(cat "$venv/installed" 2>/dev/null)" ] || return 0
  for python in /usr/bin/python3 python3 python3.13 python3.12 python3.11 ""; do
    [ -n "$python" ] || fail "Python 3.11 or later is needed, as in Debian 12 and Ubuntu 24.04"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  echo "Installing Python packages into $venv"
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --constraint constraints.txt "$@"
  echo "$stamp" >"$venv/installed"
}
