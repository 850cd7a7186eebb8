package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shirou/gopsutil/v4/process"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// node is a harness node that can be made to suffer.
type node struct {
	*harness.Node
	provider    string
	adminConfig *rest.Config
	// registry and base are nil for the process provider.
	registry *harness.Proxy
	base     oci.Layer

	// probePort answers HTTP probes.
	probePort int32

	// agentTurn is held by the fault that has the agent's process.
	agentTurn sync.Mutex
	// updating guards the count of the stormy ConfigMap's updates.
	updating sync.Mutex
	updates  int
	// agentKills grows before each kill, so that a reader can tell that it was cut short.
	agentKills atomic.Int64
	violations atomic.Int64
	// staticVersions counts the manifests whose pods were seen to run.
	staticVersions atomic.Int64

	mu   sync.Mutex
	past past
	pods map[string]*podStory
	// execs holds the output of each that has not ended.
	execs sets.Set[*harness.Transcript]

	tally      tally
	empty      emptyState
	leakChecks int
}

func startNode(t *testing.T, provider string) *node {
	t.Helper()
	n := &node{
		provider: provider, pods: map[string]*podStory{}, execs: sets.New[*harness.Transcript](),
		past: past{logsOnDisk: provider == processProvider},
	}
	env := []string{"VKUBELET_PODS=250"}
	if provider == containerProvider {
		env = slices.Concat(env, machine.AgentEnv(), []string{"VKUBELET_CLUSTER_DNS=10.96.0.10"})
		base, err := registry.Busybox()
		expect.NoError(t, err)
		// Made first, it is closed last: the harness needs it to delete the pods.
		n.registry, n.base, n.probePort = harness.NewProxy(t, setup.registry.Host), base, 80
	} else {
		// The host may have no web server, and its processes share its network anyway.
		listener := harness.Listen(t)
		server := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), ReadHeaderTimeout: expect.Patience}
		go func() { _ = server.Serve(listener) }() // It ends with the listener.
		n.probePort = harness.PortOf(listener)
	}
	n.Node = harness.NewNode(t, env...)
	expect.NoError(t, os.Mkdir(n.manifests(), 0o700))
	n.Env = append(n.Env, "VKUBELET_STATIC_POD_PATH="+n.manifests())
	var err error
	n.adminConfig, err = n.Cluster.Config(controlplane.Admin())
	expect.NoError(t, err)
	if ownMachine() {
		expect.NoError(t, os.Mkdir(n.StateDir(), 0o700))
		expect.NoError(t, mountDisk(n.StateDir()))
		n.AfterStop = func() { expect.NoError(t, errors.Join(n.Sweep(expect.Patience), unmountDisk(n.StateDir()))) }
	}
	n.SetConfigMap(stormy, nil)
	n.watchPods()
	n.Start()
	return n
}

func (n *node) violate(format string, args ...any) {
	n.T.Helper()
	n.violations.Add(1)
	n.T.Errorf("%s: %s", n.provider, fmt.Sprintf(format, args...))
}

func (n *node) checkAgentRuns() {
	if !n.Running() {
		n.violate("the agent exited by itself:\n%s", child.Tail(n.Log(), 30))
	}
}

// keeper returns the one that serves, and not one that has stopped and only waits for its children.
func (n *node) keeper() (*process.Process, error) {
	serves := func(p *process.Process) bool {
		args, _ := p.CmdlineSlice()
		return slices.Equal(args, []string{n.Binary, "keeper", "on-demand", n.StateDir()})
	}
	// A child that it has forked has its arguments too, until that runs its own program.
	return findProcess("keeper", func(p *process.Process) bool {
		if !serves(p) {
			return false
		}
		parent, err := p.Ppid()
		return err == nil && !serves(&process.Process{Pid: parent})
	})
}

func (n *node) isKeeper(p *process.Process) bool {
	args, _ := p.CmdlineSlice()
	return len(args) > 2 && args[1] == "keeper" && slices.Contains(args, n.StateDir())
}

// findProcess returns any one of the live processes that match.
func findProcess(what string, matches func(*process.Process) bool) (*process.Process, error) {
	found, err := findProcesses(matches)
	if len(found) == 0 {
		return nil, errors.Join(fmt.Errorf("no %s is running", what), err)
	}
	return found[rand.IntN(len(found))], nil
}

func findProcesses(matches func(*process.Process) bool) (found []*process.Process, err error) {
	pids, err := process.Pids()
	for _, pid := range pids {
		if p := (&process.Process{Pid: pid}); matches(p) && agent.Alive(pid) {
			found = append(found, p)
		}
	}
	return found, err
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
