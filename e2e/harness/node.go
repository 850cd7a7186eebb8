package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Node is one test's agent, and a namespace of the same name. Its methods fail the
// test rather than return errors.
type Node struct {
	*agent.Agent
	T       *testing.T
	Cluster *controlplane.ControlPlane
	Admin   kubernetes.Interface
	Pods    corev1.PodInterface
	Proxy   *Proxy
	process *child.Process
	user    controlplane.User
	scratch string
	// AfterStop is called at the test's end, once the pods and the agent are gone.
	AfterStop func()

	PodHistory  *History[*v1.Pod]
	NodeHistory *History[*v1.Node]
	Events      *History[*v1.Event]
}

// StartNode returns a Ready node. env holds NAME=value settings for its agent.
func StartNode(t *testing.T, env ...string) *Node {
	t.Helper()
	n := NewNode(t, env...)
	n.Start()
	return n
}

// NewNode prepares a node without starting its agent.
func NewNode(t *testing.T, env ...string) *Node {
	t.Helper()
	return NewNodeIn(t, Suite.Cluster, env...)
}

// NewNodeIn is NewNode for any control plane.
func NewNodeIn(t *testing.T, cluster *controlplane.ControlPlane, env ...string) *Node {
	t.Helper()
	number := Suite.nodes.Add(1)
	name := fmt.Sprintf("node-%d", number)
	n := &Node{
		Agent: &agent.Agent{
			Binary: Suite.binary, Name: name, Dir: filepath.Join(Suite.dir, name),
			FirstUID: Suite.firstUID + number*agent.UIDsPerAgent,
			Env:      append([]string{"VKUBELET_MAX_RESTART_BACKOFF=1s"}, env...),
		},
		T:       t,
		Cluster: cluster,
		Admin:   cluster.Client,
		Pods:    cluster.Client.CoreV1().Pods(name),
		Proxy:   NewProxy(t, cluster.Address),
		scratch: filepath.Join(Suite.dir, name, "scratch"),
	}
	expect.NoError(t, errors.Join(os.MkdirAll(n.Scratch(""), 0o700), os.Chmod(n.Dir, 0o711), os.Chmod(n.Scratch(""), 0o777)))
	n.ActAs(controlplane.Node(name))
	n.CreateNamespace(name)

	n.PodHistory = Record(t, n.Admin, &v1.Pod{}, "pods", name, "")
	n.NodeHistory = Record(t, n.Admin, &v1.Node{}, "nodes", "", "metadata.name="+name)
	n.Events = Record(t, n.Admin, &v1.Event{}, "events", name, "")
	t.Cleanup(n.cleanUp)
	return n
}

// In returns the node for use in a subtest, which must not start or stop its agent.
func (n *Node) In(t *testing.T) *Node {
	sub := *n
	sub.T = t
	return &sub
}

func (n *Node) CreateNamespace(name string) {
	n.T.Helper()
	_, err := n.Admin.CoreV1().Namespaces().Create(n.T.Context(), &v1.Namespace{ObjectMeta: Named(name)}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	expect.Eventually(n.T, "the namespace", func(ctx context.Context) error { return n.Cluster.CheckNamespace(ctx, name) })
}

// ActAs sets the identity of the agent's next run.
func (n *Node) ActAs(user controlplane.User) {
	n.T.Helper()
	n.user = user
	config, err := n.Cluster.Config(user)
	expect.NoError(n.T, err)
	config.Host = "https://" + n.Proxy.Address
	expect.NoError(n.T, controlplane.WriteKubeconfig(n.Kubeconfig(), config))
}

// Launch runs the agent and waits for nothing.
func (n *Node) Launch() {
	n.T.Helper()
	process, err := Suite.agents.start(n.Agent)
	expect.NoError(n.T, err)
	n.process = process
}

func (n *Node) Start() {
	n.T.Helper()
	n.Launch()
	n.AwaitServing()
}

// AwaitServing waits until this run of the agent, not an earlier one, is behind a Ready Node.
func (n *Node) AwaitServing() {
	n.T.Helper()
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	defer cancel()
	expect.NoError(n.T, n.process.Await(ctx, func(ctx context.Context) error {
		if err := n.CheckReady(ctx, n.Admin); err != nil {
			return err
		}
		// Each run has a new port. The API server's node proxy serves no loopback address.
		client, err := kubernetes.NewForConfig(n.As(controlplane.Admin()))
		if err != nil {
			return err
		}
		return client.CoreV1().RESTClient().Get().AbsPath("/healthz").Do(ctx).Error()
	}))
}

// Stop sends SIGTERM and expects a clean exit.
func (n *Node) Stop() {
	n.T.Helper()
	n.process.Stop(expect.Patience)
	expect.Equal(n.T, "exit code after SIGTERM", n.process.ExitCode(), 0)
}

// Running reports whether the agent's latest run has yet to end.
func (n *Node) Running() bool { return n.process.Running() }

// AgentPID is the process ID of the agent's latest run.
func (n *Node) AgentPID() int32 { return n.process.PID() }

// Kill is kill -9.
func (n *Node) Kill() { n.process.Kill() }

// Signal sends a signal to the running agent, and waits for nothing.
func (n *Node) Signal(sig os.Signal) {
	n.T.Helper()
	expect.NoError(n.T, n.process.Signal(sig))
}

// AwaitExit waits for the agent to end, and returns its exit code.
func (n *Node) AwaitExit() int {
	n.T.Helper()
	select {
	case <-n.process.Done():
	case <-time.After(expect.Patience):
		n.T.Fatalf("the agent did not exit:\n%s", child.Tail(n.Log(), 20))
	}
	return n.process.ExitCode()
}

// RunToExit runs an agent that should give up by itself, and returns its exit code and output.
func RunToExit(t *testing.T, a *agent.Agent) (int, string) {
	t.Helper()
	before, _ := os.ReadFile(a.Log()) // Missing before the first run.
	process, err := Suite.agents.start(a)
	expect.NoError(t, err)
	select {
	case <-process.Done():
	case <-time.After(expect.Patience):
		process.Kill()
		t.Fatalf("the agent did not exit:\n%s", child.Tail(a.Log(), 20))
	}
	log, err := os.ReadFile(a.Log())
	expect.NoError(t, err)
	return process.ExitCode(), string(log[len(before):])
}

// Crash kills the agent, and gives the verdict that the node controller would take 50 seconds to reach.
func (n *Node) Crash() {
	n.T.Helper()
	n.Kill()
	_, err := n.Admin.CoreV1().Nodes().PatchStatus(n.T.Context(), n.Name,
		[]byte(`{"status": {"conditions": [{"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}]}}`))
	expect.NoError(n.T, err)
}

// RefusesToStart expects a run of the agent to end with the code, and to print all the parts.
func (n *Node) RefusesToStart(code int, parts ...string) {
	n.T.Helper()
	got, output := RunToExit(n.T, n.Agent)
	expect.Equal(n.T, "exit code", got, code)
	expect.Contains(n.T, "the output", output, parts...)
}

func (n *Node) AgentLog() string {
	n.T.Helper()
	log, err := os.ReadFile(n.Log())
	expect.NoError(n.T, err)
	return string(log)
}

func (n *Node) AwaitLog(part string) {
	n.T.Helper()
	expect.Eventually(n.T, "the agent's log", func(context.Context) error {
		if !strings.Contains(n.AgentLog(), part) {
			return fmt.Errorf("no %q", part)
		}
		return nil
	})
}

func (n *Node) Object() *v1.Node {
	n.T.Helper()
	object, err := n.Admin.CoreV1().Nodes().Get(n.T.Context(), n.Name, metav1.GetOptions{})
	expect.NoError(n.T, err)
	return object
}

// AwaitNode waits until the Node exists and meets the condition.
func (n *Node) AwaitNode(what string, condition func(*v1.Node) bool) *v1.Node {
	n.T.Helper()
	return n.NodeHistory.Await(n.T, "the Node to "+what, func(v Version[*v1.Node]) bool { return !v.Gone && condition(v.Object) })
}

func (n *Node) AwaitLease(what string, condition func(*coordinationv1.Lease) bool) (lease *coordinationv1.Lease) {
	n.T.Helper()
	expect.Eventually(n.T, "the Lease to "+what, func(ctx context.Context) (err error) {
		lease, err = n.Admin.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(ctx, n.Name, metav1.GetOptions{})
		if err == nil && !condition(lease) {
			return fmt.Errorf("it is %v", lease)
		}
		return err
	})
	return lease
}

func NodeCondition(node *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.NodeCondition{}
}

func Named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
