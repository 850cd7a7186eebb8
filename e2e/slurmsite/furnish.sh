# Runs inside the machine's namespaces, with the variables that hosts.go sets.
umask 022

disk=$(mktemp -d)
chmod 755 "$disk"
mkdir "$root" /run/munge /run/devices
mount --bind "$disk" "$root"
cd "$root"
mkdir etc config home log controller node
mkdir -m 1777 shared compute-tmp
mkdir -m 700 home/root
mount --bind config "$config"

if [ -n "$apptainer" ]; then
  mkdir "$apptainer_prefix"
  mount --bind -o ro "$apptainer" "$apptainer_prefix"
fi

cp /etc/passwd /etc/group etc/
for user in $users; do
  name=${user%:*} id=${user#*:}
  sed -i "/^$name:/d" etc/passwd etc/group
  echo "$name:x:$id:$id::$root/home/$name:/bin/sh" >>etc/passwd
  echo "$name:x:$id:" >>etc/group
  install -d -m 700 -o "$id" -g "$id" "home/$name"
done
printf '%s %s\n' 127.0.0.1 localhost "$login_ip" "$login" "$compute_ip" "$compute" >etc/hosts
# Nothing listens there, so a look-up fails at once.
echo "nameserver $login_ip" >etc/resolv.conf
for file in passwd group hosts resolv.conf; do mount --bind "etc/$file" "/etc/$file"; done
echo "$login" >/proc/sys/kernel/hostname

# The host's own may be closed to users.
mknod -m 666 /run/devices/fuse c 10 229
mknod -m 666 /run/devices/tun c 10 200
mount --bind /run/devices/fuse /dev/fuse
mount --bind /run/devices/tun /dev/net/tun
# Slurm wants a device for each GPU. These are /dev/null and /dev/zero.
mknod -m 666 /run/devices/gpu0 c 1 3
mknod -m 666 /run/devices/gpu1 c 1 5

ip netns add "$compute"
ip link add "$compute" up master "$bridge" type veth peer name eth0 netns "$compute"
ip -netns "$compute" -batch - <<END
link set lo up
link set eth0 up
address add $compute_ip/24 dev eth0
route add default via $login_ip
END
