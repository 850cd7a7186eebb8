package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/container/network"
)

// clearKernel removes the pods' namespaces, the mounts in the state directory and the kubelet's folder, and the bridge if it is this agent's.
func (a *Agent) clearKernel() error {
	pods, err := filepath.Glob(filepath.Join(a.StateDir(), "run", "pods", "*"))
	for _, pod := range pods {
		namespaces := namespace.Set(filepath.Join(pod, "ns"))
		err = errors.Join(err, namespaces.Remove(), UnmountBelow(namespaces.Roots()), os.RemoveAll(namespaces.Roots()))
	}
	if link, missing := netlink.LinkByName(network.BridgeName); missing == nil && strings.HasPrefix(link.Attrs().Alias, a.StateDir()+"/") {
		err = errors.Join(err, netlink.LinkDel(link))
	}
	return errors.Join(err, UnmountBelow(a.StateDir()), UnmountBelow(a.KubeletDir()))
}

// UnmountBelow removes every mount under a folder.
func UnmountBelow(dir string) error {
	for {
		mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return !strings.HasPrefix(m.Mountpoint, dir+"/"), false })
		if err != nil || len(mounts) == 0 {
			return err
		}
		// The shortest path is hidden by no other, and takes those below with it.
		top := slices.MinFunc(mounts, func(a, b *mountinfo.Info) int { return len(a.Mountpoint) - len(b.Mountpoint) })
		if err := unix.Unmount(top.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("unmount %s: %w", top.Mountpoint, err)
		}
	}
}
