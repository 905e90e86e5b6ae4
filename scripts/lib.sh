# Set-up that the scripts share. Source it from bash, in the project's root.

tools=$PWD/.tools
for folder in "$tools"/*/bin; do
    if [ -d "$folder" ]; then PATH=$PATH:$folder; fi
done

say() { printf '%s\n' "$*" >&2; }
die() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Prints the commands python3.10 and later that work here, oldest first.
list_pythons() {
    local minor
    for minor in {10..20}; do
        if "python3.$minor" -c '' 2>/dev/null; then echo "python3.$minor"; fi
    done
}

# use_venv FOLDER PIP_ARGUMENT...
# Makes the virtual environment if need be, installs into it, and puts it first on PATH.
use_venv() {
    local venv=$PWD/$1 python wanted
    shift
    if [ ! -x "$venv/bin/pip" ]; then
        python=python3
        if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            python=$(list_pythons | tail -n 1)
        fi
        [ -n "$python" ] || die "Python 3.10 or later is needed, and none is on PATH."
        "$python" -m venv "$venv" ||
            die "$python cannot make a virtual environment. On Debian, install python3-venv."
    fi
    wanted="$* $(cksum <setup.cfg)"
    if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
        say "Installing $* into $venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check "$@" ||
            die "pip could not install $*."
        echo "$wanted" >"$venv/installed"
    fi
    PATH=$venv/bin:$PATH
}

# conda_create FOLDER PACKAGE
conda_create() {
    local conda
    for conda in micromamba mamba conda; do
        have "$conda" || continue
        say "Installing conda-forge's $2 into $1"
        "$conda" create --yes --quiet --prefix "$1" --override-channels \
            --channel conda-forge "$2" >&2
        return
    done
    return 1
}

from_conda_forge() { conda_create "$tools/$1" "$1" && PATH=$PATH:$tools/$1/bin; }

# other_server PROGRAM VERSION
# Prints the path of that version of a server. It stays off PATH, where it would hide the usual one.
other_server() {
    local folder=$tools/servers/$1-$2
    [ -x "$folder/bin/$1" ] || conda_create "$folder" "$1=$2" ||
        die "$1 $2 comes from conda-forge. Install micromamba or conda, and try again."
    echo "$folder/bin/$1"
}

from_debian() (
    have apt-get || exit
    as_root=
    if [ "$(id -u)" != 0 ]; then as_root=sudo; fi
    say "Installing Debian's $1 with ${as_root:+sudo }apt-get"
    # We start our own servers, so tell Debian not to start the system's one now.
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap '$as_root rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' | $as_root tee $policy >/dev/null
        $as_root chmod +x $policy
    fi
    $as_root apt-get update -qq >&2 &&
        $as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "$1" >&2
)

from_homebrew() {
    have brew || return
    say "Installing Homebrew's $1"
    brew install "$1" >&2
}

need_redis() {
    if have redis-server || have valkey-server; then return; fi
    say "Neither redis-server nor valkey-server is on PATH."
    from_conda_forge redis-server || from_debian redis-server || from_homebrew redis ||
        die "Install Redis or Valkey, or one of micromamba, conda and Homebrew, and try again."
}

# need_program COMMAND DEBIAN_PACKAGE HOMEBREW_PACKAGE
need_program() {
    if have "$1"; then return; fi
    say "$1 is not on PATH."
    from_debian "$2" || from_homebrew "$3" || die "Install $1 and try again."
}
