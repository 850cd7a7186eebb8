//go:build linux

package namespace

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func emptySet(t *testing.T) Set {
	isolate.Need(t)
	set := Set(filepath.Join(t.TempDir(), "ns"))
	t.Cleanup(func() { must(t, set.Remove()) })
	return set
}

func inode(t *testing.T, path string) uint64 {
	var stat unix.Stat_t
	must(t, unix.Stat(path, &stat))
	return stat.Ino
}

// read returns a file as seen from the pinned namespace, or from the host's.
func read(t *testing.T, pin, path string) string {
	t.Helper()
	var data []byte
	work := func() (err error) {
		data, err = os.ReadFile(path)
		return err
	}
	if pin == "" {
		must(t, work())
	} else {
		must(t, inside(pin, work))
	}
	return strings.TrimSpace(string(data))
}

func TestCreateKeepsPinsAndFinishesHalfMadeOnes(t *testing.T) {
	set, spec := emptySet(t), Spec{Network: true, IPC: true, Hostname: "web-0"}
	must(t, set.Create(spec))
	network := inode(t, set.Network())
	must(t, unix.Unmount(set.UTS(), 0))
	must(t, set.Create(spec))

	if inode(t, set.Network()) != network {
		t.Error("the network namespace was replaced")
	}
	for _, pin := range []string{set.Network(), set.UTS(), set.IPC()} {
		if !Pinned(pin) || inode(t, pin) == inode(t, threadNamespace(pin)) {
			t.Errorf("%s is not a namespace of the pod's own", pin)
		}
	}
	if got := read(t, set.UTS(), "/proc/sys/kernel/hostname"); got != "web-0" {
		t.Errorf("the host name is %q", got)
	}
}

func pinsInNetnsDir() []string {
	pins, _ := filepath.Glob(netnsDir + "/cni-????????-????-????-????-????????????")
	return pins
}

func TestNetworkPinsAreWhereAddOnsLookUntilRemoved(t *testing.T) {
	ours, theirs := emptySet(t), emptySet(t)
	for _, set := range []Set{ours, theirs} {
		must(t, set.Create(Spec{Network: true, Hostname: "pod"}))
	}
	if pins := pinsInNetnsDir(); len(pins) != 2 {
		t.Fatalf("got the pins %q, want two", pins)
	}
	must(t, ours.Remove())
	if pins := pinsInNetnsDir(); len(pins) != 1 || !Pinned(theirs.Network()) {
		t.Errorf("got the pins %q, want only %s", pins, theirs.Network())
	}
	// A crash leaves a bare file, and may take the folder.
	must(t, errors.Join(unix.Unmount(theirs.Network(), 0), unix.Unmount(theirs.UTS(), 0), os.RemoveAll(string(theirs))))
	must(t, theirs.Remove())
	if pins := pinsInNetnsDir(); len(pins) > 0 {
		t.Errorf("%q is left", pins)
	}
}

func TestNetworkPinOfAnEarlierReleaseIsKept(t *testing.T) {
	set := emptySet(t)
	old := filepath.Join(string(set), "net")
	must(t, os.Mkdir(string(set), 0o700))
	must(t, pin(old, unix.CLONE_NEWNET, setLoopbackUp))
	must(t, set.Create(Spec{Network: true, Hostname: "pod"}))
	if set.Network() != old || len(pinsInNetnsDir()) > 0 {
		t.Errorf("the pod has %s and %q, want only %s", set.Network(), pinsInNetnsDir(), old)
	}
	must(t, set.Remove())
	if Pinned(old) {
		t.Errorf("%s is left", old)
	}
}

func TestNoThreadStaysInAPod(t *testing.T) {
	var sets []Set
	for range 20 {
		sets = append(sets, emptySet(t))
	}
	original := map[string]uint64{}
	for _, kind := range []string{"net", "uts", "ipc"} {
		original[kind] = inode(t, "/proc/self/ns/"+kind)
	}
	var group sync.WaitGroup
	for _, set := range sets {
		group.Go(func() {
			if err := set.Create(Spec{Network: true, IPC: true, Hostname: "pod"}); err != nil {
				t.Error(err)
			}
			err := inside(set.Network(), func() error { return fmt.Errorf("%t", unix.Gettid() == unix.Getpid()) })
			if err.Error() != "false" {
				t.Errorf("on the main thread: %v", err)
			}
		})
	}
	group.Wait()
	for kind, want := range original {
		threads, _ := filepath.Glob("/proc/self/task/*/ns/" + kind)
		for _, thread := range threads {
			if inode(t, thread) != want {
				t.Errorf("%s is a pod's", thread)
			}
		}
	}
}

func TestSysctlsAreSetInThePodAlone(t *testing.T) {
	set := emptySet(t)
	must(t, set.Create(Spec{Network: true, IPC: true, Hostname: "pod"}))
	for _, c := range []struct{ name, value, pin, path string }{
		{"net.ipv4.ip_local_port_range", "2000\t3000", set.Network(), "net/ipv4/ip_local_port_range"},
		{"net/ipv4/tcp_fin_timeout", "7", set.Network(), "net/ipv4/tcp_fin_timeout"},
		{"kernel.shm_rmid_forced", "1", set.IPC(), "kernel/shm_rmid_forced"},
		{"kernel.domainname", "example", set.UTS(), "kernel/domainname"},
	} {
		must(t, set.SetSysctls([]v1.Sysctl{{Name: c.name, Value: c.value}}))
		if got := read(t, c.pin, "/proc/sys/"+c.path); got != c.value {
			t.Errorf("%s is %q in the pod, want %q", c.name, got, c.value)
		}
		if read(t, "", "/proc/sys/"+c.path) == c.value {
			t.Errorf("%s changed outside the pod", c.name)
		}
	}
}

func TestRefusedSysctlsAreNamed(t *testing.T) {
	set := emptySet(t)
	must(t, set.Create(Spec{Network: true, Hostname: "pod"}))
	for name, want := range map[string]string{
		"kernel.shm_rmid_forced":   "not in a namespace of the pod's own",
		"vm.no_such_setting":       "not in a namespace of the pod's own",
		"net/../vm/no_such":        "not valid",
		"net.ipv4.no_such_setting": "no such file",
		"net.ipv4.tcp_fin_timeout": "invalid argument",
	} {
		err := set.SetSysctls([]v1.Sysctl{{Name: name, Value: "soon"}})
		if err == nil || !strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}

func TestDialReachesThePodsLoopbackAlone(t *testing.T) {
	set := emptySet(t)
	must(t, set.Create(Spec{Network: true, Hostname: "pod"}))
	onHost, err := net.Listen("tcp", "127.0.0.1:8080")
	must(t, err)
	defer onHost.Close()
	if _, err := set.Dial(t.Context(), 8080); err == nil || !strings.Contains(err.Error(), "connection refused") {
		t.Errorf("with no listener in the pod: %v", err)
	}
	for _, address := range []string{"127.0.0.1:8080", "[::1]:8080"} {
		var listener net.Listener
		must(t, inside(set.Network(), func() (err error) {
			listener, err = net.Listen("tcp", address)
			return err
		}))
		conn, err := set.Dial(t.Context(), 8080)
		must(t, err)
		served, err := listener.Accept()
		must(t, err)
		fmt.Fprint(served, address)
		served.Close()
		if got, _ := io.ReadAll(conn.(*net.TCPConn)); string(got) != address {
			t.Errorf("got %q, want %q", got, address)
		}
		conn.Close()
		listener.Close()
	}
}
