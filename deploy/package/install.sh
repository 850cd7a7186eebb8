#!/bin/sh
# The work of `make install`, which sets PREFIX and DESTDIR. It starts and restarts nothing.
set -eu
umask 022

# A unit's command line has its own meaning for most other characters.
case $PREFIX in
[!/]* | *[!A-Za-z0-9/._+-]*)
  echo "PREFIX must be an absolute path of letters, digits and ._+-, not '$PREFIX'." >&2
  exit 1
  ;;
esac
program=${PREFIX%/}/bin/vkubelet
settings=$DESTDIR/etc/vkubelet/vkubelet.env

# install_service FILE FOLDER
install_service() {
  mkdir -p "$2"
  sed -E "s,/usr(/local)?/bin/vkubelet,$program," "$1" >"$2/${1##*/}"
  echo "Installed $2/${1##*/}"
}

# install_completion SHELL PATH, where PATH is below PREFIX/share
install_completion() {
  path=$DESTDIR${PREFIX%/}/share/$2
  mkdir -p "${path%/*}"
  install -m 644 "agent/local/completion/vkubelet.$1" "$path"
  echo "Installed $path"
}

mkdir -p "$DESTDIR${program%/*}" "${settings%/*}"
# The path never lacks a program: a running keeper starts pods through it.
install -m 755 vkubelet "$DESTDIR$program.new"
mv -f "$DESTDIR$program.new" "$DESTDIR$program"
echo "Installed $DESTDIR$program"

if [ -e "$settings" ] || [ -L "$settings" ]; then
  echo "Kept $settings"
else
  install -m 600 deploy/vkubelet.env "$settings"
  echo "Installed $settings"
fi

manifests=$DESTDIR${PREFIX%/}/share/vkubelet/deploy/kubernetes
mkdir -p "$manifests"
install -m 644 deploy/kubernetes/*.yaml "$manifests"
echo "Installed $manifests"

install_completion bash bash-completion/completions/vkubelet
install_completion fish fish/vendor_completions.d/vkubelet.fish
if [ "${PREFIX%/}" = /usr ] && [ -e /etc/debian_version ]; then
  install_completion zsh zsh/vendor-completions/_vkubelet # Debian's zsh has site-functions only in /usr/local.
else
  install_completion zsh zsh/site-functions/_vkubelet
fi

if [ "$(uname)" = Darwin ]; then
  # Not in /Library/LaunchDaemons, where it would start at the next boot.
  install_service deploy/launchd/vkubelet.plist "$DESTDIR$PREFIX/share/vkubelet"
  exit
fi
case ${PREFIX%/} in
/usr | /usr/local) units=$PREFIX/lib/systemd/system ;;
*) units=/etc/systemd/system ;; # systemd looks under no other prefix.
esac
for unit in deploy/systemd/*.service; do
  install_service "$unit" "$DESTDIR$units"
done
drop_ins=$DESTDIR${PREFIX%/}/share/vkubelet/deploy/systemd
mkdir -p "$drop_ins"
install -m 644 deploy/systemd/*.conf "$drop_ins"
echo "Installed $drop_ins"
if [ -z "$DESTDIR" ] && [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
