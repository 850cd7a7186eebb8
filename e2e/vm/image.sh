#!/usr/bin/env bash
# Makes a bootable Debian for the VM test, unless the cache has it, and prints its folder:
# vmlinuz, initrd.img, disk.img, and the key and known_hosts with which root logs in.
# The disk also has the next release's kernel, as /boot/newer/vmlinuz and initrd.img.
# DEBIAN_MIRROR overrides the mirror that this machine's apt uses.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

suite=bookworm next=trixie
packages=systemd,systemd-sysv,udev,dbus,kmod,procps,iproute2,openssh-server,linux-image-cloud-amd64
packages+=,crun,containernetworking-plugins,iptables,apparmor,bash-completion,util-linux-extra,kexec-tools
packages+=,tpm2-tools # It also brings the libraries through which systemd uses a TPM.

cache=${E2E_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/vkubelet}
image=$cache/debian-$suite-$(sha256sum <"$0" | cut -c1-12)

bootstrap() {
  local mirror=${DEBIAN_MIRROR:-}
  if [[ -z $mirror ]] && command -v apt-get >/dev/null; then
    # shellcheck disable=SC2016 # The variable is apt's.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  fi
  # In a mount namespace of its own, an interrupted run leaves nothing mounted.
  unshare --mount debootstrap --arch=amd64 --variant=minbase --include="$packages" "$suite" "$root" ${mirror:+"$mirror"}
}

# Pods in user namespaces need Linux 6.3. Everything else stays as the older release has it.
add_newer_kernel() {
  cp /etc/hosts "$root/etc/hosts"
  sed -i "s/ $suite / $next /" "$root/etc/apt/sources.list"
  # shellcheck disable=SC2016 # The inner shell expands it.
  DEBIAN_FRONTEND=noninteractive unshare --mount --pid --fork --mount-proc --root="$root" sh -ec '
    apt-get update
    apt-get install --yes --no-install-recommends linux-image-cloud-amd64
    apt-get clean
    mkdir /boot/newer
    for file in vmlinuz initrd.img; do ln "$(readlink -f /$file)" /boot/newer/$file; done'
}

configure() {
  echo vm >"$root/etc/hostname"
  printf '127.0.0.1 localhost vm\n' >"$root/etc/hosts"
  : >"$root/etc/resolv.conf"
  printf '[Match]\nMACAddress=52:54:00:00:02:15\n\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' >"$root/etc/systemd/network/uplink.network"
  # This link stands in for the keyboard: it carries only ssh, and stays up when the uplink is down.
  printf '[Match]\nMACAddress=52:54:00:00:03:15\n\n[Link]\nRequiredForOnline=no\n\n[Network]\nAddress=10.0.3.15/24\n' >"$root/etc/systemd/network/console.network"
  chroot "$root" systemctl enable systemd-networkd.service
  chroot "$root" systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service

  ssh-keygen -q -t ed25519 -N '' -C '' -f "$scratch/image/key"
  install -D -m 600 "$scratch/image/key.pub" "$root/root/.ssh/authorized_keys"
  echo "vm $(cut -d' ' -f1,2 "$root/etc/ssh/ssh_host_ed25519_key.pub")" >"$scratch/image/known_hosts"
}

mkdir -p "$cache"
exec 9>"$image.lock"
flock 9
if [[ ! -d $image ]]; then
  ((EUID == 0)) || { echo "Making the VM's image needs root." >&2; exit 1; }
  echo "Making a Debian image in $image. This takes a few minutes, once." >&2
  scratch=$image.partial root=$image.partial/root
  rm -rf --one-file-system "$scratch"
  mkdir -p "$scratch/image"
  bootstrap >&2
  cp "$root"/boot/vmlinuz-* "$scratch/image/vmlinuz"
  cp "$root"/boot/initrd.img-* "$scratch/image/initrd.img"
  add_newer_kernel >&2
  configure >&2
  mkfs.ext4 -q -d "$root" "$scratch/image/disk.img" 4G >&2
  mv "$scratch/image" "$image"
  rm -rf --one-file-system "$scratch"
fi
echo "$image"
