package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shirou/gopsutil/v4/process"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// node is a harness node that can be made to suffer.
type node struct {
	*harness.Node
	provider string
	// registry and base are nil for the process provider.
	registry *harness.Proxy
	base     oci.Layer

	// agentKills grows before each kill, so that a reader can tell that it was cut short.
	agentKills atomic.Int64
	violations atomic.Int64

	mu   sync.Mutex
	past past
	pods map[string]*podStory

	tally      tally
	empty      emptyState
	leakChecks int
}

func startNode(t *testing.T, provider string) *node {
	t.Helper()
	n := &node{provider: provider, pods: map[string]*podStory{}, past: past{logsOnDisk: provider == processProvider}}
	env := []string{"VKUBELET_PODS=250"}
	if provider == containerProvider {
		env = slices.Concat(env, machine.AgentEnv(), []string{"VKUBELET_CLUSTER_DNS=10.96.0.10"})
		base, err := registry.Busybox()
		expect.NoError(t, err)
		// Made first, it is closed last: the harness needs it to delete the pods.
		n.registry, n.base = harness.NewProxy(t, setup.registry.Host), base
	}
	n.Node = harness.NewNode(t, env...)
	if ownMachine() {
		expect.NoError(t, os.Mkdir(n.StateDir(), 0o700))
		expect.NoError(t, mountDisk(n.StateDir()))
		n.AfterStop = func() { expect.NoError(t, errors.Join(n.Sweep(expect.Patience), unmountDisk(n.StateDir()))) }
	}
	n.watchPods()
	n.Start()
	return n
}

func (n *node) violate(format string, args ...any) {
	n.T.Helper()
	n.violations.Add(1)
	n.T.Errorf("%s: %s", n.provider, fmt.Sprintf(format, args...))
}

// suffer causes a fault, ends it, and notes when it was.
func (n *node) suffer(f fault) {
	began := time.Now()
	switch f.kind {
	case killAgent:
		n.checkAgentRuns()
		n.agentKills.Add(1)
		n.Kill()
		time.Sleep(f.lasts)
		n.Launch()
	case killKeeper:
		// If the agent is away too, the previous kill has left none yet.
		if err := n.patiently(func() error {
			keeper, err := n.keeper()
			if err != nil {
				return err
			}
			began = time.Now()
			return keeper.Kill()
		}); err != nil {
			n.violate("%v:\n%s", err, child.Tail(n.Log(), 20))
			return
		}
	case cutLink:
		n.Proxy.Cut()
		time.Sleep(f.lasts)
		n.Proxy.Restore()
	case stallLink:
		n.Proxy.Stall(f.lasts)
	case stallRegistry:
		if n.registry == nil {
			return
		}
		n.registry.Stall(f.lasts)
	case fillDisk:
		err := n.patiently(func() error { return shrinkDisk(n.StateDir(), f.inodes, f.spare) })
		time.Sleep(f.lasts)
		if err := errors.Join(err, restoreDisk(n.StateDir())); err != nil {
			n.T.Errorf("filling the disk: %v", err)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.past.faults[f.kind] = append(n.past.faults[f.kind], span{began, time.Now()})
}

func (n *node) checkAgentRuns() {
	if !n.Running() {
		n.violate("the agent exited by itself:\n%s", child.Tail(n.Log(), 30))
	}
}

func (n *node) keeper() (*process.Process, error) {
	return n.find("keeper", "on-demand", n.StateDir())
}

// find returns the node's process that has these arguments. A child that it has
// forked has them too, until that runs its own program.
func (n *node) find(args ...string) (*process.Process, error) {
	matches := func(pid int32) bool {
		p := &process.Process{Pid: pid}
		if has, _ := p.CmdlineSlice(); len(has) == 0 || has[0] != n.Binary || !slices.Equal(has[1:], args) {
			return false
		}
		dir, _ := p.Cwd()
		return (len(args) > 0 || dir == n.Dir) && agent.Alive(pid)
	}
	pids, err := process.Pids()
	for _, pid := range pids {
		if p := (&process.Process{Pid: pid}); matches(pid) {
			if parent, err := p.Ppid(); err == nil && !matches(parent) {
				return p, nil
			}
		}
	}
	return nil, errors.Join(fmt.Errorf("no vkubelet %q is running", args), err)
}

func (n *node) patiently(try func() error) error {
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	defer cancel()
	return retry(ctx, try)
}

// retry returns try's last error if ctx ends first.
func retry(ctx context.Context, try func() error) error {
	for pause := 20 * time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pause):
		}
	}
}
