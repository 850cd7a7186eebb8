# The profile of a container that names none. It forbids what containerd's does:
# mounts, changes to the host through /proc and /sys, and reaching into other profiles.
profile vkubelet-default flags=(attach_disconnected,mediate_deleted) {
  capability,
  file,
  network,
  umount,
  deny mount,

  # What others may do to a container is for their own profiles to say.
  signal (receive),
  ptrace (readby,tracedby),
  signal (send) peer=vkubelet-default,
  ptrace (read,trace) peer=vkubelet-default,

  # In /proc, only the processes' folders and the shm sysctls can be written.
  deny /proc/* w,
  deny /proc/{[^0-9s],s[^y]}*/** w,
  deny /proc/sys/[^k]** w,
  deny /proc/sys/kernel/{[^s],s[^h]}** w,

  # In /sys, only cgroups can.
  deny /sys/{[^f],f[^s]}*/** wklx,
  deny /sys/fs/{[^c],c[^g]}*/** wklx,

  # These cannot even be read.
  deny /proc/{kcore,sysrq-trigger} rwklx,
  deny /sys/{devices/virtual/powercap,firmware,kernel/security}/** rwklx,
}
