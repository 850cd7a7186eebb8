package egress

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

const hostIP = "198.51.100.2"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// setUpHost makes the test's own network that of a compute node with no default route, whose name server is on its loopback.
func setUpHost(t *testing.T) {
	veth := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "node0", Flags: net.FlagUp}, PeerName: "switch0"}
	must(t, netlink.LinkAdd(veth))
	must(t, netlink.LinkSetUp(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: veth.PeerName}}))
	must(t, netlink.AddrAdd(veth, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(hostIP), Mask: net.CIDRMask(24, 32)}}))
	t.Cleanup(func() { must(t, netlink.LinkDel(veth)) })

	// The real file may be a link into /run, so the whole folder is replaced.
	etc := t.TempDir()
	must(t, os.WriteFile(filepath.Join(etc, "resolv.conf"), []byte("nameserver 127.0.0.53\n"), 0o644))
	must(t, unix.Mount(etc, "/etc", "", unix.MS_BIND, ""))
	t.Cleanup(func() { must(t, unix.Unmount("/etc", unix.MNT_DETACH)) })
	nameServer, err := net.ListenPacket("udp", "127.0.0.53:53")
	must(t, err)
	t.Cleanup(func() { nameServer.Close() })
	go func() {
		for query := make([]byte, 512); ; {
			size, from, err := nameServer.ReadFrom(query)
			if err != nil {
				return
			}
			_, _ = nameServer.WriteTo(query[:size], from)
		}
	}()
}

// greet echoes a byte on each connection, and returns the port.
func greet(t *testing.T, listener net.Listener) string {
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = io.CopyN(conn, conn, 1)
			conn.Close()
		}
	}()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

// exchange succeeds if something answers at the address.
func exchange(network, address string) error {
	conn, err := net.DialTimeout(network, address, time.Second)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write([]byte("?"))
	_, err = conn.Read(make([]byte, 1))
	return err
}

// inNetwork calls f on a thread in the network namespace.
func inNetwork(namespace *os.File, f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

func startPod(t *testing.T) int {
	pod := exec.Command("sleep", "600")
	root := []syscall.SysProcIDMap{{Size: 1}}
	pod.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET, UidMappings: root, GidMappings: root}
	must(t, pod.Start())
	t.Cleanup(func() { _, _ = pod.Process.Kill(), pod.Wait() })
	return pod.Process.Pid
}

// childNamed returns the ID of the test's child whose name begins so.
func childNamed(t *testing.T, prefix string) int {
	processes, err := proc.List()
	must(t, err)
	for _, p := range processes {
		args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID))
		command, _, _ := strings.Cut(string(args), "\x00")
		if p.Parent == os.Getpid() && strings.HasPrefix(filepath.Base(command), prefix) {
			return p.PID
		}
	}
	t.Fatalf("%s is not running", prefix)
	return 0
}

func TestEachProgramLetsAPodOutAndNothingIn(t *testing.T) {
	isolate.Need(t)
	setUpHost(t)
	if got := HostIP(t.Context(), []string{"127.0.0.1:1", "203.0.113.1:1", "198.51.100.1:1"}); got != hostIP {
		t.Errorf("the host's address is %s, want %s", got, hostIP)
	}
	onHost, err := net.Listen("tcp", ":0")
	must(t, err)
	hostPort := greet(t, onHost)

	for _, name := range []string{pasta, slirp4netns} {
		t.Run(name, func(t *testing.T) {
			path, err := exec.LookPath(name)
			if err != nil {
				isolate.Skip(t, name+" is not installed")
			}
			pod := startPod(t)
			namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pod))
			must(t, err)
			defer namespace.Close()
			var inPod net.Listener
			must(t, inNetwork(namespace, func() (err error) {
				inPod, err = net.Listen("tcp", ":8888")
				return err
			}))
			podPort := greet(t, inPod)
			fromPod := func(network, address string) error {
				return inNetwork(namespace, func() error { return exchange(network, address) })
			}
			expectReachable := func(network, address string) {
				t.Helper()
				var last error
				if wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, 20*time.Second, true, func(context.Context) (bool, error) {
					last = fromPod(network, address)
					return last == nil, nil
				}) != nil {
					t.Fatalf("the pod does not reach %s: %v", address, last)
				}
			}

			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			ready, ended := make(chan struct{}), make(chan error, 1)
			go func() {
				ended <- Program{name, path}.Run(ctx, pod, slog.New(slog.NewTextHandler(t.Output(), nil)), func() { close(ready) })
			}()
			select {
			case <-ready:
			case err := <-ended:
				t.Fatal(err)
			}
			expectReachable("tcp", hostIP+":"+hostPort)
			expectReachable("udp", forwarderIP+":53")
			expectReachable("tcp", PodIP+":"+podPort)
			for _, alias := range []string{"127.0.0.1", gatewayIP, forwarderIP} {
				if fromPod("tcp", alias+":"+hostPort) == nil {
					t.Errorf("the pod reaches the host's loopback at %s", alias)
				}
			}
			for _, ip := range []string{"127.0.0.1", hostIP} {
				if exchange("tcp", ip+":"+podPort) == nil {
					t.Errorf("the host reaches the pod at %s", ip)
				}
			}

			first := childNamed(t, name)
			must(t, syscall.Kill(first, syscall.SIGTERM))
			expectReachable("tcp", hostIP+":"+hostPort)
			if childNamed(t, name) != first {
				t.Error("SIGTERM ended the program")
			}
			must(t, syscall.Kill(first, syscall.SIGKILL))
			expectReachable("tcp", hostIP+":"+hostPort)
			cancel()
			must(t, <-ended)
		})
	}
}

func TestAProgramThatCannotStartIsGivenUpWithItsWords(t *testing.T) {
	dir := t.TempDir()
	if _, err := Find(dir); err == nil {
		t.Error("found a program in an empty folder")
	}
	must(t, os.WriteFile(filepath.Join(dir, slirp4netns), []byte("#!/bin/sh\necho no tun device >&2; exit 1"), 0o755))
	program, err := Find("relative:" + dir)
	must(t, err)
	// No process has this ID, so no route appears.
	err = program.Run(t.Context(), -1, slog.New(slog.DiscardHandler), func() { t.Error("the network is said to be ready") })
	if want := "slirp4netns ended (exit status 1): no tun device"; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
