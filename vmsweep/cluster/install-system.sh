#!/usr/bin/env bash
# Give a Debian or Ubuntu machine what a vmsweep worker needs, and any further packages named.
# It uses sudo only for what is missing, so a second run changes nothing.
set -euo pipefail

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

if [ "$(uname -sm)" != "Linux x86_64" ] || ! command -v apt-get > /dev/null; then
    echo "VMs need Debian 12, Ubuntu 24.04 or a later release on x86-64, which this machine ($(uname -sm)) is not." >&2
    echo "It can still send sweeps to a cluster: run 'make install', and see docs/guides/install.md." >&2
    exit 2
fi

missing=()
for package in qemu-system-x86 qemu-utils bubblewrap mmdebstrap debian-archive-keyring uidmap squashfs-tools \
    zstd gcc libc6-dev python3 python3-venv git "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
    echo "Installing ${missing[*]}"
    # One unreachable third-party source should not stop this; a package that is really missing does, below.
    as_root apt-get update -qq || true
    # A machine that has just booted may be upgrading itself. dpkg prints three lines for each package, even with -qq.
    if ! said=$(as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 \
        install -y -qq --no-install-recommends "${missing[@]}" 2>&1 < /dev/null); then
        tail -n 15 <<< "$said" >&2
        exit 1
    fi
    # The tests start servers of their own. The servers of these packages would listen on every interface.
    if [ -d /run/systemd/system ]; then
        [[ " ${missing[*]} " != *" docker-registry "* ]] || as_root systemctl disable --now docker-registry
        [[ " ${missing[*]} " != *" openssh-server "* ]] || as_root systemctl disable --now ssh.socket ssh.service
    fi
fi

# An ordinary user needs a range of ids to build a Debian system with.
user=$(id -un)
if [ "$(id -u)" != 0 ] && ! grep -qs "^$user:" /etc/subuid; then
    first=$({ cat /etc/subuid /etc/subgid 2> /dev/null || true; } |
        awk -F: -v top=100000 '$2 + $3 > top { top = $2 + $3 } END { print top }')
    echo "Giving $user a range of subordinate ids"
    as_root touch /etc/subuid /etc/subgid
    as_root usermod --add-subuids "$first-$((first + 65535))" --add-subgids "$first-$((first + 65535))" "$user"
fi

remove_profile() {
    [ -e "/etc/apparmor.d/$1" ] || return 0
    echo "Removing the AppArmor profile $1"
    if as_root grep -qs "^$1 " /sys/kernel/security/apparmor/profiles; then
        as_root apparmor_parser --remove "/etc/apparmor.d/$1"
    fi
    as_root rm "/etc/apparmor.d/$1"
}

# Tell whether this bubblewrap makes namespaces for an ordinary user, and lets a program in them open a file that has
# no name, as QEMU must. Ubuntu 24.04's optional profile for bubblewrap allows only the first.
jail_works() {
    local unprivileged=()
    [ "$(id -u)" != 0 ] || unprivileged=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    "${unprivileged[@]}" sh -ec 'file=$(mktemp -p /tmp); exec 3<> "$file"; rm "$file"
        "$0" --unshare-all --unshare-user --disable-userns --ro-bind / / --proc /proc --chdir / \
            sh -c ": <> /proc/self/fd/3"' "$1"
}

# An earlier vmsweep installed these. They let any program use the two tools to get past the limit described below.
remove_profile vmsweep-bwrap
remove_profile vmsweep-mmdebstrap

# Ubuntu gives capabilities in a user namespace only to programs whose AppArmor profile allows that. It has profiles
# for mmdebstrap and, from 25.04, for bubblewrap. Where the system's bubblewrap will not do, the jail gets a copy with a
# profile of its own, so that nothing changes for Flatpak and the other users of /usr/bin/bwrap.
copy=/usr/local/libexec/vmsweep/bwrap
profile="abi <abi/4.0>,

# vmsweep's copy of bubblewrap may set up namespaces. Whatever it starts is also held to the second profile.
profile vmsweep-jail $copy flags=(attach_disconnected,mediate_deleted) {
  userns, capability, mount, umount, pivot_root,
  network, unix, signal, ptrace, io_uring,
  /{,**} mrwlk,
  /** px -> vmsweep-jail//&vmsweep-jailed,
}

# A jailed program has no capability, mounts nothing and makes no user namespace.
profile vmsweep-jailed flags=(attach_disconnected,mediate_deleted) {
  network, unix, signal, ptrace, io_uring,
  /{,**} mrwlk,
  /** ix,
}"

if [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2> /dev/null)" != 1 ]; then
    : # There is no limit. A copy from a time when there was one is kept up to date below.
elif jail_works /usr/bin/bwrap 2> /dev/null; then
    remove_profile vmsweep-jail
    [ ! -e "$copy" ] || as_root rm "$copy"
elif [ ! -d /sys/kernel/security/apparmor ]; then
    echo "To run VMs in this container, its host must allow user namespaces: see docs/guides/clusters.md." >&2
elif [ "$(cat /etc/apparmor.d/vmsweep-jail 2> /dev/null)" != "$profile" ] || ! jail_works "$copy" 2> /dev/null; then
    echo "Allowing $copy to make user namespaces, with no capabilities for the programs that it starts"
    as_root tee /etc/apparmor.d/vmsweep-jail <<< "$profile" > /dev/null
    as_root chmod 644 /etc/apparmor.d/vmsweep-jail
    as_root apparmor_parser --replace /etc/apparmor.d/vmsweep-jail
    as_root install -D -m 755 /usr/bin/bwrap "$copy"
    jail_works "$copy"
fi
if [ -e "$copy" ] && ! cmp -s /usr/bin/bwrap "$copy"; then
    echo "Installing the system's newer bubblewrap as $copy"
    as_root install -m 755 /usr/bin/bwrap "$copy"
fi

if [ "$(id -u)" != 0 ] && [ -e /dev/kvm ] && [ ! -w /dev/kvm ]; then
    echo "To use KVM, run 'sudo usermod -aG kvm $user' and log in again." >&2
fi
