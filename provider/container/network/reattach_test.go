//go:build linux

package network

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func TestPodsComeBackFromARebootWithTheUplinkDown(t *testing.T) {
	r := newRig(t)
	cidrs := []string{"10.1.0.0/29", "fd00:1::/125"}
	n := r.openBridge(t, cidrs...)
	heldNetns, _ := attach(t, n, withPorts("held"))
	webNetns, before := attach(t, n, published())

	must(t, unix.Unmount(heldNetns, 0))
	must(t, unix.Unmount(webNetns, 0))
	link, err := findLink()
	must(t, err)
	must(t, netlink.LinkDel(link))
	flush(t)

	n = r.openBridge(t, cidrs...)
	r.plugin(t, "portmap", `[ "$CNI_COMMAND" = DEL ] || [ -e mended ] || exit 1; exec env PATH="${PATH#*:}" portmap`)
	web := newNetns(t)
	_, err = n.Attach(t.Context(), published(), web)
	wantError(t, err, "failed to set up network")
	// The failure has cost the pod no address: of the five, three are free.
	for _, name := range []string{"a", "b", "c"} {
		attach(t, n, withPorts(name))
	}
	_, err = n.Attach(t.Context(), withPorts("extra"), newNetns(t))
	wantError(t, err, "no IP addresses available")

	writeFile(t, r.dir+"/mended", "")
	after, err := n.Attach(t.Context(), published(), web)
	must(t, err)
	if !slices.Equal(after, before) || !slices.Equal(n.Addresses("uid-web"), before) {
		t.Fatalf("the addresses went from %v to %v", before, after)
	}
	serve(t, web)
	wantSeenAs(t, onHost, "127.0.0.1", "8080", "10.1.0.1")
	wantSeenAs(t, onHost, after[1], "80", "fd00:1::1")

	router := uplink(t, 1400)
	serve(t, router)
	for range 2 {
		must(t, n.repair(t.Context()))
	}
	wantSeenAs(t, web, "192.0.2.2", "80", "192.0.2.1")
	wantSeenAs(t, router, "192.0.2.1", "8080", "192.0.2.2")
	for netns, name := range map[string]string{onHost: BridgeName, web: podInterface} {
		in(t, netns, func() error {
			link, err := netlink.LinkByName(name)
			if err == nil && link.Attrs().MTU != 1400 {
				t.Errorf("the MTU of %s is %d, want the uplink's", name, link.Attrs().MTU)
			}
			return err
		})
	}

	must(t, n.Detach(t.Context(), "uid-web", web))
	if _, ips := attach(t, n, withPorts("extra")); !slices.Equal(ips[:1], before[:1]) {
		t.Errorf("the next pod got %v, and not the address that was released", ips)
	}
	if left, _ := filepath.Glob(r.dir + "/state/ipam/*"); len(left) != 1 {
		t.Errorf("more than the pool is left: %v", left)
	}
}
