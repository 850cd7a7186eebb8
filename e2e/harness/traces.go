package harness

import (
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shirou/gopsutil/v4/process"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Traces lists what pods and agents can leave on the machine. A namespace shows as
// the mount, process or link that holds it.
func (n *Node) Traces() []string {
	n.T.Helper()
	var found []string
	add := func(kind, what string) { found = append(found, kind+" "+strings.TrimSpace(what)) }
	lines := func(command ...string) []string {
		return slices.Collect(strings.Lines(Succeed(n.T, exec.Command(command[0], command[1:]...))))
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	expect.NoError(n.T, err)
	for line := range strings.Lines(string(mounts)) {
		add("mount", strings.Fields(line)[4])
	}
	for _, line := range lines("ip", "-brief", "link") {
		add("link", strings.Fields(line)[0])
	}
	for _, line := range lines("ip", "-4", "route") {
		add("route", strings.Replace(line, "linkdown", "", 1))
	}
	for _, line := range lines("iptables-save") {
		if strings.HasPrefix(line, "-A") || strings.HasPrefix(line, ":") && strings.Contains(line, " - ") {
			add("rule", strings.Split(line, " [")[0])
		}
	}
	for _, line := range lines("nft", "list", "tables") {
		if !slices.Contains([]string{"nat", "filter", "mangle"}, strings.Fields(line)[2]) { // Those are iptables' own.
			add("nftables", line)
		}
	}
	walk("/sys/fs/cgroup", func(path string, entry fs.DirEntry) {
		if entry.IsDir() {
			add("cgroup", path)
		}
	})
	ofAPod := n.NamesAPod()
	for _, root := range []string{n.Dir, "/var/log", "/var/lib/cni"} {
		walk(root, func(path string, entry fs.DirEntry) {
			if _, err := netip.ParseAddr(entry.Name()); err == nil {
				add("address", path)
			} else if root != n.Dir && !entry.IsDir() || ofAPod(entry.Name()) {
				add("file", path)
			}
		})
	}
	all, err := process.Processes()
	expect.NoError(n.T, err)
	for _, p := range all {
		// The harness accounts for the agent and the keeper.
		if args, _ := p.CmdlineSlice(); len(args) > 0 && (args[0] != n.Binary || len(args) > 1 && args[1] != "keeper") {
			add("process", fmt.Sprint(p.Pid, " ", args[0]))
		}
	}
	slices.Sort(found)
	return found
}

// NamesAPod returns a test of whether a text holds the UID of any pod seen so far.
func (n *Node) NamesAPod() func(string) bool {
	pods := n.PodHistory.Latest()
	return func(text string) bool {
		return slices.ContainsFunc(pods, func(v Version[*v1.Pod]) bool { return strings.Contains(text, string(v.Object.UID)) })
	}
}

// walk passes over what is missing, or goes missing meanwhile.
func walk(root string, visit func(string, fs.DirEntry)) {
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil {
			visit(path, entry)
		}
		return nil
	})
}
