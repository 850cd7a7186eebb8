package upgrade

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// hostProcesses stands for the process provider, beside the names of the OCI runtimes.
const hostProcesses = "process"

// node is a harness node whose binary can be replaced.
type node struct {
	*harness.Node
	containers bool
	// today is the path of the binary under test.
	today string
	// port is where a server pod answers with "served".
	port int32
}

func newNode(t *testing.T, runtime string) node {
	t.Helper()
	n := node{Node: harness.NewNode(t), containers: runtime != hostProcesses}
	n.today, n.Binary = n.Binary, filepath.Join(n.Dir, "vkubelet")
	if n.containers {
		n.port = 80
		n.Env = slices.Concat(n.Env, machine.AgentEnv(), []string{"VKUBELET_OCI_RUNTIME=" + runtime, "VKUBELET_CLUSTER_DNS=10.96.0.10"})
		n.AfterStop = func() {
			if out, err := n.Subcommand("reset").CombinedOutput(); err != nil {
				t.Errorf("vkubelet reset: %v\n%s", err, out)
			}
		}
		return n
	}
	// The host may have no web server, and its processes share its network anyway.
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "served") }))
	t.Cleanup(server.Close)
	n.port = int32(netip.MustParseAddrPort(server.Listener.Addr().String()).Port())
	return n
}

// install replaces the node's binary as a package manager would, under whatever runs it.
func (n node) install(binary string) {
	n.T.Helper()
	content, err := os.ReadFile(binary)
	expect.NoError(n.T, err)
	expect.NoError(n.T, errors.Join(harness.WriteFile(n.Binary+".new", content, 0o755), os.Rename(n.Binary+".new", n.Binary)))
}

func (n node) keeperPID() int32 {
	n.T.Helper()
	keeper, err := n.Keeper()
	expect.NoError(n.T, err)
	return keeper.Pid
}

// exec runs a script in the folder under which the main container has its volumes.
func (n node) exec(pod *v1.Pod, script string) string {
	n.T.Helper()
	return strings.TrimSpace(n.Kubectl("exec", pod.Name, "--container=main", "--", "sh", "-c", enterRoot+script))
}

func (n node) awaitOutput(pod *v1.Pod, script, want string) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprintf("%q to print %q", script, want), func(context.Context) error {
		if got := n.exec(pod, script); got != want {
			return fmt.Errorf("it prints %q", got)
		}
		return nil
	})
}

func (n node) answers(address string) {
	n.T.Helper()
	_, body := harness.Request(n.T, &rest.Config{Host: "http://" + address, Timeout: expect.Patience}, http.MethodGet, "/")
	expect.Equal(n.T, "the answer from "+address, body, "served\n")
}

func (n node) remove(pods ...*v1.Pod) {
	n.T.Helper()
	for _, pod := range pods {
		n.Delete(pod)
	}
	for _, pod := range pods {
		n.AwaitGone(pod)
	}
}

// traces are the harness's on a machine of the test's own, and else the pods' files.
func (n node) traces() (found []string) {
	n.T.Helper()
	if ownMachine() {
		return n.Traces()
	}
	ofAPod := n.NamesAPod()
	_ = filepath.WalkDir(n.StateDir(), func(path string, _ fs.DirEntry, _ error) error {
		if ofAPod(path) {
			found = append(found, "file "+path)
		}
		return nil
	})
	return found
}

// awaitNoTraces waits until no trace names a pod or is leaked, and returns the others.
func (n node) awaitNoTraces(leaked func(trace string) bool) (traces []string) {
	n.T.Helper()
	ofAPod := n.NamesAPod()
	expect.Eventually(n.T, "the pods to leave nothing behind", func(context.Context) error {
		traces = n.traces()
		var left []error
		for _, trace := range traces {
			if ofAPod(trace) || leaked(trace) {
				left = append(left, errors.New(trace))
			}
		}
		return errors.Join(left...)
	})
	return traces
}
