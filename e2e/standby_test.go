package e2e

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// newContender prepares a mock node's first agent. The trace level logs each request.
func newContender(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	n := harness.NewNode(t, append([]string{
		"VKUBELET_PROVIDER=mock", "VKUBELET_LEADER_ELECT=true", "VKUBELET_METRICS_ADDR=127.0.0.1:0", "VKUBELET_LOG_LEVEL=trace",
	}, env...)...)
	n.ActAs(controlplane.Admin())
	return n
}

// standBy starts another agent, at the address 127.0.0.2.
func standBy(n *harness.Node) *harness.Node {
	n.T.Helper()
	standby := n.Standby()
	standby.Env = append(standby.Env, "VKUBELET_NODE_IP=127.0.0.2", "VKUBELET_LISTEN_ADDRESS=127.0.0.2")
	standby.Launch()
	standby.AwaitLog("standing by")
	return standby
}

func electionLease(n *harness.Node) *coordinationv1.Lease {
	n.T.Helper()
	lease, err := n.Admin.CoordinationV1().Leases(metav1.NamespaceSystem).Get(n.T.Context(), "vkubelet-"+n.Name, metav1.GetOptions{})
	expect.NoError(n.T, err)
	return lease
}

func expectLeader(n *harness.Node, value int) {
	n.T.Helper()
	_, metrics := askHealth(n, "/metrics")
	expect.Contains(n.T, "the metrics", metrics, fmt.Sprintf("vkubelet_leader{node=%q} %d", n.Name, value))
}

func runServer(n *harness.Node, name string) *v1.Pod {
	n.T.Helper()
	pod := n.Pod(name, harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	return n.Run(pod)
}

func awaitTakeover(n *harness.Node, pod *v1.Pod, ip string) {
	n.T.Helper()
	n.AwaitNode("have the address "+ip, func(node *v1.Node) bool { return node.Status.Addresses[0].Address == ip })
	adopted := n.Await(pod, "be adopted", func(pod *v1.Pod) bool { return harness.Ready(pod) && pod.Status.HostIP == ip })
	expect.Equal(n.T, "the pod's container", harness.StatusOf(adopted, "main"), harness.StatusOf(pod, "main"))
}

func TestStandbyWritesNothingAndTakesOverFromACleanStop(t *testing.T) {
	t.Parallel()
	// The Lease outlasts the test's patience, so only its release can bring the takeover.
	n := newContender(t, "VKUBELET_LEADER_LEASE_DURATION=5m")
	n.Start()
	standby := standBy(n)
	pod := runServer(n, "web")

	for _, path := range []string{"/healthz", "/readyz"} {
		status, body := askHealth(standby, path)
		expect.Equal(t, "the standby's "+path+": "+body, status, http.StatusOK)
	}
	expectLeader(n, 1)
	expectLeader(standby, 0)
	requests := regexp.MustCompile(`verb=(\w+)`).FindAllStringSubmatch(standby.AgentLog(), -1)
	expect.Equal(t, "the standby's requests were logged", len(requests) > 0, true)
	for _, request := range requests {
		expect.Equal(t, "a standby's request", request[1], http.MethodGet)
	}

	n.Stop()
	awaitTakeover(n, pod, "127.0.0.2")
	expectLeader(standby, 1)
	runServer(n, "later")
}

func TestStandbyTakesOverFromAKilledLeader(t *testing.T) {
	t.Parallel()
	n := newContender(t)
	n.Start()
	standBy(n)
	pod := runServer(n, "web")
	n.Kill()
	awaitTakeover(n, pod, "127.0.0.2")
}

func TestLeaderThatLosesTheLeaseExits(t *testing.T) {
	t.Parallel()
	for name, unseat := range map[string]func(leader *harness.Node, takeover func()){
		"cut off": func(leader *harness.Node, takeover func()) {
			leader.Proxy.Cut()
			takeover()
		},
		"paused": func(leader *harness.Node, takeover func()) {
			leader.Signal(syscall.SIGSTOP)
			takeover()
			leader.Signal(syscall.SIGCONT)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newContender(t)
			n.Start()
			standBy(n)
			pod := runServer(n, "web")
			unseat(n, func() { awaitTakeover(n, pod, "127.0.0.2") })
			successor := *electionLease(n).Spec.HolderIdentity

			expect.Equal(t, "the old leader's exit code", n.AwaitExit(), 1)
			expect.Contains(t, "its log", n.AgentLog(), "this agent has lost the lead")
			expect.Equal(t, "the Lease's holder", *electionLease(n).Spec.HolderIdentity, successor)
			expect.Equal(t, "the Node's address", n.Object().Status.Addresses[0].Address, "127.0.0.2")
		})
	}
}

func TestLeaderStopsOnSeeingASuccessor(t *testing.T) {
	t.Parallel()
	// The deadline for a renewal outlasts the test's patience.
	n := newContender(t, "VKUBELET_LEADER_LEASE_DURATION=5m")
	n.Start()
	n.Kubectl("patch", "lease", "--namespace=kube-system", "vkubelet-"+n.Name, "--type=merge", `--patch={"spec":{"holderIdentity":"usurper"}}`)
	expect.Equal(t, "the exit code", n.AwaitExit(), 1)
	expect.Contains(t, "the log", n.AgentLog(), "is now held by", "usurper")
	expect.Equal(t, "the Lease's holder", *electionLease(n).Spec.HolderIdentity, "usurper")
}

func TestElectionWithoutRightsIsExplained(t *testing.T) {
	t.Parallel()
	n := newContender(t)
	n.ActAs(controlplane.Node(n.Name))
	n.Launch()
	expect.Eventually(t, "/readyz to say why", func(context.Context) error {
		_, body := askHealth(n, "/readyz")
		if !strings.Contains(body, "cannot use the Lease kube-system/vkubelet-"+n.Name) {
			return fmt.Errorf("it says %q", body)
		}
		return nil
	})
	expect.Contains(t, "doctor's report", harness.Execute(t, n.Subcommand("doctor")).Stdout, "a node's own credentials cannot hold the Lease")
}
