package soak

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// All of this acts on the test's own namespaces.

// bootIDFile stands in for the kernel's.
const bootIDFile = "/run/soak-boot-id"

func mountBootID() error {
	if err := newBootID(); err != nil {
		return err
	}
	return unix.Mount(bootIDFile, "/proc/sys/kernel/random/boot_id", "", unix.MS_BIND, "")
}

func newBootID() error { return os.WriteFile(bootIDFile, []byte(uuid.NewUUID()+"\n"), 0o644) }

// resetKernel does what a reboot does to the pinned namespaces, the links, the firewall and the boot ID.
func resetKernel() error {
	const netnsDir = "/run/netns"
	err := unmountBelow(netnsDir)
	_ = unix.Unmount(netnsDir, unix.MNT_DETACH) // It need not be a mount.
	return errors.Join(err, os.RemoveAll(netnsDir), deleteLinks(), flushFirewall(), newBootID())
}

func unmountBelow(dir string) error {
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

// removeCgroups tries again, as a group stays busy until its last process is reaped.
func removeCgroups(name string) error {
	ctx, cancel := context.WithTimeout(context.Background(), expect.Patience)
	defer cancel()
	return retry(ctx, func() error {
		var groups []string
		err := filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() && strings.Contains(path+"/", "/"+name+"/") {
				groups = append(groups, path)
			}
			return err
		})
		for _, group := range slices.Backward(groups) {
			err = errors.Join(err, os.Remove(group))
		}
		return err
	})
}

func deleteLinks() error {
	links, err := netlink.LinkList()
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		return deleteLinks() // The kernel is still taking down the pods' namespaces.
	}
	for _, link := range links {
		if name := link.Attrs().Name; name != machine.Link && (link.Type() == "veth" || link.Type() == "bridge") {
			if failure := netlink.LinkDel(link); !errors.Is(failure, unix.ENODEV) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}

// flushFirewall serves both kinds of iptables: restoring a table with no rules empties it.
func flushFirewall() error {
	const flush = `iptables-save | grep -E '^(\*|COMMIT)' | iptables-restore && nft flush ruleset`
	if out, err := exec.Command("sh", "-c", flush).CombinedOutput(); err != nil {
		return fmt.Errorf("flush the firewall: %w: %s", err, out)
	}
	return nil
}
