//go:build linux

package network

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
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/setting"
)

const (
	asAgent = "attach-and-hang"
	// onHost stands for the test's own network namespace.
	onHost = "/proc/self/ns/net"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == asAgent {
		n, err := rigIn(os.Args[2]).tryOpen()
		if err == nil {
			_, err = n.Attach(context.Background(), podWith("web", v1.PodSpec{}), os.Args[3])
		}
		fmt.Fprintln(os.Stderr, "the agent was to be killed during ADD:", err)
		os.Exit(1)
	}
	os.Exit(isolate.Main(m))
}

// rig is a node with the real plugins, and a folder for more.
type rig struct {
	dir     string
	options Options
	cidrs   []string
	changed chan struct{}
}

func realPlugins() []string {
	return Options{BinDirs: filepath.SplitList(os.Getenv("CNI_PATH"))}.withDefaults().BinDirs
}

func rigIn(dir string) *rig {
	return &rig{dir: dir, changed: make(chan struct{}, 100), options: Options{
		BinDirs: append([]string{dir + "/opt/cni/bin"}, realPlugins()...), ConfDir: setting.Path(dir + "/etc/cni/net.d"),
	}}
}

func newRig(t testing.TB) *rig {
	isolate.Need(t)
	if err := (Options{Bridge: true, BinDirs: realPlugins()}).Check(); err != nil {
		isolate.Skip(t, err.Error())
	}
	return rigIn(t.TempDir())
}

func (r *rig) tryOpen() (*Network, error) {
	return Open(r.options, Host{
		StateDir: r.dir + "/state", Log: slog.New(slog.DiscardHandler),
		PodCIDRs: func() []string { return r.cidrs }, Changed: func() { r.changed <- struct{}{} },
	})
}

func (r *rig) open(t testing.TB) *Network {
	n, err := r.tryOpen()
	must(t, err)
	t.Cleanup(func() { must(t, n.Reset(context.Background())) })
	return n
}

func (r *rig) openBridge(t testing.TB, cidrs ...string) *Network {
	r.options.Bridge, r.cidrs = true, cidrs
	return r.open(t)
}

// configure writes a network whose first plugin is ptp or stands in for it.
func (r *rig) configure(t *testing.T, file, subnet, plugin string, more ...string) {
	first := fmt.Sprintf(`"type":%q,"ipam":{"type":"host-local","subnet":%q,"dataDir":%q}`, plugin, subnet, r.dir+"/state/pool")
	if filepath.Ext(file) == ".conflist" {
		first = `"plugins":[` + strings.Join(append([]string{"{" + first + "}"}, more...), ",") + "]"
	}
	writeFile(t, filepath.Join(string(r.options.ConfDir), file), `{"cniVersion":"0.4.0","name":"addon",`+first+"}")
}

// plugin installs a shell script, in which ptp is the real plugin.
func (r *rig) plugin(t *testing.T, name, script string) {
	writeFile(t, filepath.Join(r.options.BinDirs[0], name), "#!/bin/sh\nPATH=$CNI_PATH:$PATH\ncd '"+r.dir+"'\n"+script+"\n")
}

// leftovers lists what pods hold: links, addresses, records and cached results.
func (r *rig) leftovers(t *testing.T) []string {
	var left []string
	for _, pattern := range []string{"attachments/*", "results/*", "*/*/10.*", "*/*/fd00*"} {
		files, _ := filepath.Glob(r.dir + "/state/" + pattern)
		left = append(left, files...)
	}
	links, err := netlink.LinkList()
	must(t, err)
	for _, link := range links {
		if name := link.Attrs().Name; strings.HasPrefix(name, "veth") || strings.HasPrefix(name, "bwp") {
			left = append(left, name)
		}
	}
	return left
}

func (r *rig) wantNothingLeft(t *testing.T) {
	t.Helper()
	eventually(t, func() bool { return len(r.leftovers(t)) == 0 }, func() string { return fmt.Sprint("left: ", r.leftovers(t)) })
}

func eventually(t *testing.T, holds func() bool, describe func() string) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(describe())
		}
	}
}

func newNetns(t testing.TB) string {
	set := namespace.Set(t.TempDir())
	must(t, set.Create(namespace.Spec{Network: true, Hostname: "pod"}))
	t.Cleanup(func() { must(t, set.Remove()) })
	return set.Network()
}

func attach(t testing.TB, n *Network, pod *v1.Pod) (netns string, ips []string) {
	t.Helper()
	netns = newNetns(t)
	ips, err := n.Attach(t.Context(), pod, netns)
	must(t, err)
	return netns, ips
}

func in(t *testing.T, netns string, work func() error) {
	t.Helper()
	target, err := os.Open(netns)
	must(t, err)
	defer target.Close()
	home, err := os.Open(onHost)
	must(t, err)
	defer home.Close()
	runtime.LockOSThread()
	must(t, unix.Setns(int(target.Fd()), unix.CLONE_NEWNET))
	err = work()
	must(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	runtime.UnlockOSThread()
	must(t, err)
}

// serve tells each caller of port 80 its address.
func serve(t *testing.T, netns string) {
	for _, family := range []string{"tcp4", "tcp6"} {
		var listener net.Listener
		in(t, netns, func() (err error) {
			listener, err = net.Listen(family, ":80")
			return err
		})
		t.Cleanup(func() { listener.Close() })
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				fmt.Fprint(conn, conn.RemoteAddr().(*net.TCPAddr).IP)
				conn.Close()
			}
		}()
	}
}

func wantSeenAs(t *testing.T, from, ip, port, want string) {
	t.Helper()
	var conn net.Conn
	in(t, from, func() (err error) {
		conn, err = net.DialTimeout("tcp", net.JoinHostPort(ip, port), 10*time.Second)
		return err
	})
	defer conn.Close()
	if got, _ := io.ReadAll(conn); string(got) != want {
		t.Errorf("%s port %s saw the caller as %q, want %q", ip, port, got, want)
	}
}

// uplink joins the host, at 192.0.2.1 and 2001:db8::1, to its router in a new namespace, at .2 and ::2.
func uplink(t *testing.T, mtu int) string {
	router := newNetns(t)
	file, err := os.Open(router)
	must(t, err)
	defer file.Close()
	link := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "uplink", MTU: mtu}, PeerName: "uplink", PeerNamespace: netlink.NsFd(file.Fd())}
	must(t, netlink.LinkAdd(link))
	t.Cleanup(func() { must(t, netlink.LinkDel(link)) })
	for i, netns := range []string{onHost, router} {
		in(t, netns, func() error {
			end, err := netlink.LinkByName("uplink")
			must(t, err)
			must(t, os.WriteFile("/proc/sys/net/ipv6/conf/uplink/accept_dad", []byte("0"), 0o600))
			for _, format := range []string{"192.0.2.%d/24", "2001:db8::%d/64"} {
				address, _ := netlink.ParseAddr(fmt.Sprintf(format, i+1))
				must(t, netlink.AddrAdd(end, address))
			}
			return netlink.LinkSetUp(end)
		})
	}
	must(t, netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP("192.0.2.2")}))
	return router
}

func command(t *testing.T, line string) string {
	t.Helper()
	words := strings.Fields(line)
	out, err := exec.Command(words[0], words[1:]...).Output()
	must(t, err)
	return string(out)
}

func firewall(t *testing.T) string {
	return command(t, "iptables -S") + command(t, "iptables -t nat -S") + command(t, "ip6tables -S") + command(t, "ip6tables -t nat -S")
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

func writeFile(t testing.TB, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}

func podWith(name string, spec v1.PodSpec) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID("uid-" + name)}, Spec: spec}
}

// useIPTables puts one of the two back-ends first on PATH.
func useIPTables(t *testing.T, backEnd string) {
	program, err := exec.LookPath("xtables-" + backEnd + "-multi")
	if err != nil {
		isolate.Skip(t, err.Error())
	}
	dir := t.TempDir()
	for _, name := range []string{"iptables", "iptables-restore", "ip6tables", "ip6tables-restore"} {
		must(t, os.Symlink(program, dir+"/"+name))
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	if _, err := ipv6().list(t.Context(), "nat"); err != nil {
		isolate.Skip(t, err.Error())
	}
}

// background runs a task until the test's clean-up.
func background(t *testing.T, task func(context.Context)) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { task(t.Context()) })
}
