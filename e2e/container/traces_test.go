package container

import (
	"context"
	"fmt"
	"io/fs"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"
	"github.com/shirou/gopsutil/v4/process"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// traces lists what pods and agents can leave on the machine. A namespace shows as
// the mount, process or link that holds it.
func (n node) traces() []string {
	n.T.Helper()
	var found []string
	add := func(kind, what string) { found = append(found, kind+" "+strings.TrimSpace(what)) }
	lines := func(command ...string) []string {
		return slices.Collect(strings.Lines(harness.Succeed(n.T, exec.Command(command[0], command[1:]...))))
	}
	for line := range strings.Lines(read(n.T, "/proc/self/mountinfo")) {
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
		if !slices.Contains([]string{"nat", "filter"}, strings.Fields(line)[2]) { // Those are iptables' own.
			add("nftables", line)
		}
	}
	walk("/sys/fs/cgroup", func(path string, entry fs.DirEntry) {
		if entry.IsDir() {
			add("cgroup", path)
		}
	})
	for _, root := range []string{n.Dir, "/var/log", "/var/lib/cni"} {
		walk(root, func(path string, entry fs.DirEntry) {
			if _, err := netip.ParseAddr(entry.Name()); err == nil {
				add("address", path)
			} else if root != n.Dir && !entry.IsDir() || n.ofAPod(entry.Name()) {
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

func (n node) ofAPod(file string) bool {
	for _, v := range n.PodHistory.Latest() {
		if strings.Contains(file, string(v.Object.UID)) {
			return true
		}
	}
	return false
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

func (n node) awaitTraces(what string, want []string) {
	n.T.Helper()
	expect.Eventually(n.T, what, func(context.Context) error {
		if diff := cmp.Diff(want, n.traces()); diff != "" {
			return fmt.Errorf("(-want +got):\n%s", diff)
		}
		return nil
	})
}

// awaitNoPodTraces waits until no file is named after a pod.
func (n node) awaitNoPodTraces() {
	n.T.Helper()
	expect.Eventually(n.T, "the pods' files to go", func(context.Context) error {
		traces := n.traces()
		if i := slices.IndexFunc(traces, n.ofAPod); i >= 0 {
			return fmt.Errorf("%s is left", traces[i])
		}
		return nil
	})
}
