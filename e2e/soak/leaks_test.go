package soak

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/shirou/gopsutil/v4/process"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// census counts things by their description.
type census map[string]int

// stateFile begins the description of a file or folder in the state directory.
const stateFile = "state file "

// emptyState is what a node has with no pods.
type emptyState struct{ node, keeperGoroutines census }

// beyond lists what the census has more of than an empty node. HTTP clients and servers
// keep a few idle connections, each with a socket and goroutines.
func (c census) beyond(empty census) error {
	const pooled = 8
	var excess []error
	for _, what := range slices.Sorted(maps.Keys(c)) {
		allowed := empty[what]
		if what == "agent's descriptor socket" || strings.Contains(what, "net/http") || strings.Contains(what, "/http2") {
			allowed += pooled
		}
		if c[what] > allowed {
			excess = append(excess, fmt.Errorf("%s: %d, up from %d", what, c[what], empty[what]))
		}
	}
	return errors.Join(excess...)
}

func (n *node) noteEmptyState() {
	expect.NoError(n.T, n.patiently(func() error {
		if traces := slices.Collect(maps.Keys(n.census())); slices.ContainsFunc(traces, n.NamesAPod()) {
			return fmt.Errorf("the first pod has left some of %q", traces)
		}
		return nil
	}))
	n.empty = emptyState{n.census(), n.keeperGoroutines()}
	// These are written and removed in the background, or with the first static pod, so what may stay is listed.
	maps.DeleteFunc(n.empty.node, func(what string, _ int) bool { return strings.HasPrefix(what, stateFile+"offline/") })
	for _, name := range []string{"offline/node.json", "offline/cluster.json", "offline/spare-node.json", "offline/spare-cluster.json", "static"} {
		n.empty.node[stateFile+name] = 1
	}
}

func (n *node) checkForLeaks() {
	n.leakChecks++
	n.AwaitServing()
	if err := n.patiently(func() error {
		if err := n.noPods(n.T.Context(), metav1.ListOptions{}); err != nil {
			return err
		}
		if left := n.livePods(""); len(left) > 0 {
			return fmt.Errorf("the watch still has pod %s", left[0].Name)
		}
		return n.census().beyond(n.empty.node)
	}); err != nil {
		n.violate("the empty node has:\n%v", err)
		return
	}
	if err := n.keeperGoroutines().beyond(n.empty.keeperGoroutines); err != nil {
		n.violate("the empty node has:\n%v", err)
	}
}

func (n *node) census() census {
	c := census{}
	if ownMachine() {
		restarted := []string{harness.Suite.Tools.APIServer, harness.Suite.Tools.Scheduler, harness.Suite.Tools.ControllerManager}
		for _, trace := range n.Traces() {
			if !slices.ContainsFunc(restarted, func(program string) bool { return strings.HasSuffix(trace, " "+program) }) {
				c[trace]++
			}
		}
	}
	_ = filepath.WalkDir(n.StateDir(), func(path string, entry fs.DirEntry, _ error) error {
		name, _ := filepath.Rel(n.StateDir(), path)
		// Images stay until the disk is short of room.
		if kept, _ := regexp.MatchString(`^images/.*/[0-9a-f]{64}(\.json)?$|^keeper/keeper\.log`, name); !kept {
			c[stateFile+name]++
		} else if entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
	c.addGoroutines("agent", n.agentGoroutines())
	c.addHoldings("agent", n.AgentPID())
	expect.NoError(n.T, n.patiently(func() error {
		keeper, err := n.keeper()
		if err == nil {
			c.addHoldings("keeper", keeper.Pid)
		}
		return err
	}))
	keepers, err := findProcesses(n.isKeeper)
	expect.NoError(n.T, err)
	c["keeper"] = len(keepers)
	return c
}

// addHoldings counts a process's descriptors, and the children that it has not reaped. It needs Linux,
// and root for the descriptors.
func (c census) addHoldings(owner string, pid int32) {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range descriptors {
		if target, err := os.Readlink(path); err == nil {
			what, _, _ := strings.Cut(target, ":[")
			c[owner+"'s descriptor "+what]++
		}
	}
	pids, _ := process.Pids()
	for _, child := range pids {
		p := &process.Process{Pid: child}
		if parent, _ := p.Ppid(); parent == pid {
			if status, _ := p.Status(); slices.Contains(status, process.Zombie) {
				c[owner+"'s zombie"]++
			}
		}
	}
}

// addGoroutines counts those of a dump by the function that made them.
func (c census) addGoroutines(owner, dump string) {
	for _, match := range regexp.MustCompile(`(?m)^created by (\S+)`).FindAllStringSubmatch(dump, -1) {
		if !strings.HasPrefix(match[1], "runtime.") {
			c[owner+"'s goroutine from "+match[1]]++
		}
	}
}

// agentGoroutines leaves no connection open, which would count as a leak.
func (n *node) agentGoroutines() string {
	config := n.As(controlplane.Admin())
	secure, err := rest.TLSConfigFor(config)
	expect.NoError(n.T, err)
	status, dump := harness.Request(n.T, &rest.Config{
		Host: config.Host, Timeout: config.Timeout, Transport: &http.Transport{TLSClientConfig: secure, DisableKeepAlives: true},
	}, http.MethodGet, "/debug/pprof/goroutine?debug=2")
	if status != http.StatusOK {
		n.T.Fatalf("the agent's goroutines: %d %s", status, dump)
	}
	return dump
}

// keeperGoroutines ends the keeper, which shows them only as it dies.
func (n *node) keeperGoroutines() census {
	crashLog := filepath.Join(n.StateDir(), "keeper", "crash.log")
	if crash, _ := os.ReadFile(crashLog); len(crash) > 0 {
		n.violate("a keeper crashed:\n%s", crash)
	}
	keeper, err := n.keeper()
	expect.NoError(n.T, err)
	expect.NoError(n.T, keeper.SendSignal(syscall.SIGQUIT))
	n.AwaitDeath(keeper.Pid)
	dump, err := os.ReadFile(crashLog)
	expect.NoError(n.T, errors.Join(err, os.Truncate(crashLog, 0)))
	c := census{}
	if c.addGoroutines("keeper", string(dump)); len(c) == 0 {
		n.T.Fatalf("the keeper's last words show no goroutines:\n%s", dump)
	}
	return c
}
