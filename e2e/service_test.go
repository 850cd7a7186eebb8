package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// manager stands where systemd would: it hears the agent's notifications, and its
// systemctl gives the answer that the test sets. `make test-vm` has the real one.
type manager struct {
	n     *harness.Node
	mu    sync.Mutex
	heard []string
}

func manage(t *testing.T, n *harness.Node) *manager {
	t.Helper()
	m := &manager{n: n}
	socket, err := net.ListenPacket("unixgram", filepath.Join(n.Dir, "notify"))
	expect.NoError(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	go func() {
		for buffer := make([]byte, 4096); ; {
			size, _, err := socket.ReadFrom(buffer)
			if err != nil {
				return
			}
			m.mu.Lock()
			m.heard = append(m.heard, string(buffer[:size]))
			m.mu.Unlock()
		}
	}()
	m.setSystemState(t, "running")
	n.Env = append(n.Env, "NOTIFY_SOCKET="+socket.LocalAddr().String(), "WATCHDOG_USEC=1000000", "PATH="+n.Dir+":/usr/bin:/bin")
	return m
}

func (m *manager) setSystemState(t *testing.T, state string) {
	t.Helper()
	expect.NoError(t, harness.WriteFile(filepath.Join(m.n.Dir, "systemctl"), []byte("#!/bin/sh\necho "+state+"\n"), 0o755))
}

// await returns the messages up to the first that holds the text, and forgets them.
func (m *manager) await(t *testing.T, text string) (before []string) {
	t.Helper()
	expect.Eventually(t, "the notification "+text, func(context.Context) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		i := slices.IndexFunc(m.heard, func(message string) bool { return strings.Contains(message, text) })
		if i < 0 {
			return fmt.Errorf("heard only %q", m.heard)
		}
		before, m.heard = m.heard[:i], m.heard[i+1:]
		return nil
	})
	return before
}

func TestAbsentAPIServerMakesTheAgentUnreadyButNeverUnhealthy(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_METRICS_ADDR=127.0.0.1:0")
	systemd := manage(t, n)
	const healthy = "200 [+]heartbeat ok\n[+]pods ok\n"

	n.Proxy.Cut()
	n.Launch()
	early := systemd.await(t, "STATUS=starting; waiting for the API server")
	expect.Equal(t, "ready too early", slices.Contains(early, "READY=1"), false)
	awaitHealth(t, n, "/healthz?verbose", healthy)
	awaitHealth(t, n, "/readyz", "500 [-]started failed")

	n.Proxy.Restore()
	systemd.await(t, "READY=1")
	n.Object()
	systemd.await(t, "STATUS=node "+n.Name+" is Ready")
	awaitHealth(t, n, "/readyz?verbose", "200 [+]started ok\n[+]api-server ok\n[+]node ok\n")

	n.Proxy.Cut()
	awaitHealth(t, n, "/readyz", "500 [-]api-server failed")
	systemd.await(t, "heartbeats do not reach the API server")
	systemd.await(t, "WATCHDOG=1")
	awaitHealth(t, n, "/healthz?verbose", healthy)
	awaitHealth(t, n, "/configz", "404")
	awaitHealth(t, n, "/debug/pprof/", "404")
	n.Proxy.Restore()
	awaitHealth(t, n, "/readyz", "200")
}

func TestConfigzAndPprofNeedAuthorisation(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_ZONE=north")
	for _, path := range []string{"/configz", "/debug/pprof/", "/debug/pprof/heap", "/debug/pprof/profile?seconds=1"} {
		expectStatus(t, "anonymous", n.Anonymous(), http.MethodGet, path, http.StatusUnauthorized)
		expectStatus(t, "a user without rights", n.As(controlplane.User{Name: n.Name + "-nobody"}), http.MethodGet, path, http.StatusForbidden)
	}
	expect.Contains(t, "/configz", n.Fetch("/configz"), "VKUBELET_ZONE", "north")
	expect.Contains(t, "the profile", n.Fetch("/debug/pprof/goroutine?debug=1"), "goroutine profile")
}

func TestPodsStopGracefullyWithTheHostAndOnlyThen(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	systemd := manage(t, n)
	n.Start()
	const script = "trap 'note $HOSTNAME term; exit 0' TERM; note $HOSTNAME start; sleep 3600 & wait"
	server, job := n.Pod("server", script), n.Pod("job", script)
	server.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(server).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook("note server hook")}
	server, job = n.Run(server), n.Run(job)
	n.Notes("server", 1)
	n.Notes("job", 1)

	n.Stop()
	systemd.await(t, "STOPPING=1")
	n.Start()
	expect.Equal(t, "after a restart of the agent", n.Notes("server", 1), []string{"start"})

	systemd.setSystemState(t, "stopping")
	systemd.await(t, "READY=1")
	n.Stop()
	expect.Equal(t, "the server at the shutdown", n.Notes("server", 3), []string{"start", "hook", "term"})
	expect.Equal(t, "the job at the shutdown", n.Notes("job", 2), []string{"start", "term"})
	n.AwaitNode("say why it is not Ready", func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeReady).Message == "node is shutting down"
	})

	systemd.setSystemState(t, "running")
	n.Start()
	n.Await(server, "come back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	job = n.Await(job, "finish", harness.Finished)
	expect.Equal(t, "the job", fmt.Sprint(job.Status.Phase, " ", job.Status.Reason), "Failed Terminated")
	expect.Equal(t, "its disruption", harness.PodCondition(job, v1.DisruptionTarget).Reason, v1.PodReasonTerminationByKubelet)
}

func TestNodeIsNotReadyWithoutTheKeeperThatItWasPromised(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_START_KEEPER=false")
	n.AwaitNode("miss its keeper", func(node *v1.Node) bool {
		return strings.Contains(harness.NodeCondition(node, v1.NodeReady).Message, "systemctl start vkubelet-keeper")
	})
	pod := n.Create(n.Pod("patient", "echo ran"))
	keeper := n.Subcommand("keeper")
	expect.NoError(t, keeper.Start())
	defer func() {
		n.Delete(pod)
		n.AwaitGone(pod)
		expect.NoError(t, keeper.Process.Kill())
		_ = keeper.Wait()
	}()
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	expect.Eventually(t, "the Node to be Ready", func(ctx context.Context) error { return n.CheckReady(ctx, n.Admin) })
}
