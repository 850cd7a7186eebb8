package soak

import (
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/e2e/agent"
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
	err := agent.UnmountBelow(netnsDir)
	_ = unix.Unmount(netnsDir, unix.MNT_DETACH) // It need not be a mount.
	return errors.Join(err, os.RemoveAll(netnsDir), deleteLinks(), flushFirewall(), newBootID())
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
