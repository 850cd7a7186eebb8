//go:build linux

package namespace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/container/userns"
)

const podIDs userns.Range = 7 * userns.Size

func ownedSet(t *testing.T) (Set, Spec) {
	set, spec := emptySet(t), Spec{Network: true, IPC: true, Hostname: "web-0", IDs: podIDs}
	if err := CheckUsers(); err != nil {
		t.Skip(err)
	}
	must(t, set.Create(spec))
	return set, spec
}

func checkOwned(t *testing.T, set Set) {
	t.Helper()
	for _, pin := range []string{set.Network(), set.UTS(), set.IPC()} {
		file, err := os.Open(pin)
		must(t, err)
		owner, err := unix.IoctlRetInt(int(file.Fd()), unix.NS_GET_USERNS)
		must(t, err)
		if inode(t, fmt.Sprint("/proc/self/fd/", owner)) != inode(t, set.User()) {
			t.Errorf("%s does not belong to the pod's user namespace", pin)
		}
		must(t, errors.Join(file.Close(), unix.Close(owner)))
	}
	if ids, err := set.IDs(); ids != podIDs || err != nil {
		t.Errorf("the IDs are %d, %v", ids, err)
	}
	if got := read(t, set.UTS(), "/proc/sys/kernel/hostname"); got != "web-0" {
		t.Errorf("the host name is %q", got)
	}
}

func TestUserNamespaceOwnsTheOthersHoweverFarACreateCame(t *testing.T) {
	set, spec := ownedSet(t)
	checkOwned(t, set)
	if _, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); !errors.Is(err, unix.ECHILD) {
		t.Errorf("a child is left: %v", err)
	}
	first := inode(t, set.User())
	must(t, set.Create(spec))
	if inode(t, set.User()) != first {
		t.Error("the user namespace was replaced")
	}
	for _, lost := range [][]string{{set.User()}, {set.User(), set.UTS(), set.IPC()}, {set.Network()}} {
		for _, pin := range lost {
			must(t, unix.Unmount(pin, 0))
		}
		must(t, set.Create(spec))
		checkOwned(t, set)
	}
	must(t, set.Remove())
	if ids, err := set.IDs(); ids != 0 || err != nil || strings.Contains(read(t, "", "/proc/self/mountinfo"), string(set)) {
		t.Errorf("something is left: %d, %v", ids, err)
	}
}

func TestSysctlsMeanWhatTheyWouldInsideTheUserNamespace(t *testing.T) {
	set, _ := ownedSet(t)
	for _, c := range []struct{ pin, name, value, want string }{
		{set.IPC(), "kernel.msgmax", "4242", "4242"},
		{set.IPC(), "fs.mqueue.msg_max", "42", "42"},
		{set.Network(), "net.ipv4.ping_group_range", "5 2147483647", "458757\t524287"},
		{set.Network(), "net.ipv4.ping_group_range", "70000 80000", "1\t0"},
	} {
		must(t, set.SetSysctls([]v1.Sysctl{{Name: c.name, Value: c.value}}))
		if got := read(t, c.pin, "/proc/sys/"+strings.ReplaceAll(c.name, ".", "/")); got != c.want {
			t.Errorf("%s=%s reads as %q on the host", c.name, c.value, got)
		}
	}
	threads, err := filepath.Glob("/proc/self/task/*/status")
	must(t, err)
	for _, thread := range threads {
		if status, err := os.ReadFile(thread); err == nil && !strings.Contains(string(status), "Uid:\t0\t0\t0\t0") {
			t.Errorf("%s is no longer root", thread)
		}
	}
}
