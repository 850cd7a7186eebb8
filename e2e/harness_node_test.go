package e2e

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
)

// node is one test's agent, and a namespace of the same name. Its methods fail the
// test rather than return errors.
type node struct {
	*agent.Agent
	t       *testing.T
	admin   kubernetes.Interface
	pods    corev1.PodInterface
	proxy   *proxy
	process *child.Process

	podHistory  *history[*v1.Pod]
	nodeHistory *history[*v1.Node]
	events      *history[*v1.Event]
}

// startNode returns a Ready node. env holds NAME=value settings for its agent.
func startNode(t *testing.T, env ...string) *node {
	t.Helper()
	n := newNode(t, env...)
	n.start()
	return n
}

// newNode prepares a node without starting its agent.
func newNode(t *testing.T, env ...string) *node {
	t.Helper()
	number := suite.nodes.Add(1)
	name := fmt.Sprintf("node-%d", number)
	n := &node{
		Agent: &agent.Agent{
			Binary: suite.binary, Name: name, Dir: filepath.Join(suite.dir, name),
			FirstUID: suite.firstUID + number*agent.UIDsPerAgent,
			Env:      append([]string{"VKUBELET_MAX_RESTART_BACKOFF=1s"}, env...),
		},
		t:     t,
		admin: suite.cluster.Client,
		pods:  suite.cluster.Client.CoreV1().Pods(name),
		proxy: newProxy(t, suite.cluster.Address),
	}
	check(t, errors.Join(os.MkdirAll(n.scratch(""), 0o700), os.Chmod(n.Dir, 0o711), os.Chmod(n.scratch(""), 0o777)))
	n.actAs(controlplane.Node(name))
	n.createNamespace(name)

	n.podHistory = record(t, &v1.Pod{}, "pods", name, "")
	n.nodeHistory = record(t, &v1.Node{}, "nodes", "", "metadata.name="+name)
	n.events = record(t, &v1.Event{}, "events", name, "")
	t.Cleanup(n.cleanUp)
	return n
}

// in returns the node for use in a subtest, which must not start or stop its agent.
func (n *node) in(t *testing.T) *node {
	sub := *n
	sub.t = t
	return &sub
}

func (n *node) createNamespace(name string) {
	n.t.Helper()
	_, err := n.admin.CoreV1().Namespaces().Create(n.t.Context(), &v1.Namespace{ObjectMeta: named(name)}, metav1.CreateOptions{})
	check(n.t, err)
	eventually(n.t, "the namespace", func(ctx context.Context) error { return suite.cluster.CheckNamespace(ctx, name) })
}

// actAs sets the identity of the agent's next run.
func (n *node) actAs(user controlplane.User) {
	n.t.Helper()
	config, err := suite.cluster.Config(user)
	check(n.t, err)
	config.Host = "https://" + n.proxy.address
	check(n.t, controlplane.WriteKubeconfig(n.Kubeconfig(), config))
}

// launch runs the agent and waits for nothing.
func (n *node) launch() {
	n.t.Helper()
	process, err := suite.agents.start(n.Agent)
	check(n.t, err)
	n.process = process
}

func (n *node) start() {
	n.t.Helper()
	n.launch()
	n.awaitServing()
}

// awaitServing waits until this run of the agent, not an earlier one, is behind a Ready Node.
func (n *node) awaitServing() {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), patience)
	defer cancel()
	check(n.t, n.process.Await(ctx, func(ctx context.Context) error {
		if err := n.CheckReady(ctx, n.admin); err != nil {
			return err
		}
		// Each run has a new port. The API server's node proxy serves no loopback address.
		client, err := kubernetes.NewForConfig(n.as(controlplane.Admin()))
		if err != nil {
			return err
		}
		return client.CoreV1().RESTClient().Get().AbsPath("/healthz").Do(ctx).Error()
	}))
}

// stop sends SIGTERM and expects a clean exit.
func (n *node) stop() {
	n.t.Helper()
	n.process.Stop(patience)
	equal(n.t, "exit code after SIGTERM", n.process.ExitCode(), 0)
}

// kill is kill -9.
func (n *node) kill() { n.process.Kill() }

// runToExit runs an agent that should give up by itself, and returns its exit code and output.
func runToExit(t *testing.T, a *agent.Agent) (int, string) {
	t.Helper()
	before, _ := os.ReadFile(a.Log()) // Missing before the first run.
	process, err := suite.agents.start(a)
	check(t, err)
	select {
	case <-process.Done():
	case <-time.After(patience):
		process.Kill()
		t.Fatalf("the agent did not exit:\n%s", child.Tail(a.Log(), 20))
	}
	log, err := os.ReadFile(a.Log())
	check(t, err)
	return process.ExitCode(), string(log[len(before):])
}

func (n *node) log() string {
	n.t.Helper()
	log, err := os.ReadFile(n.Log())
	check(n.t, err)
	return string(log)
}

func (n *node) awaitLog(part string) {
	n.t.Helper()
	eventually(n.t, "the agent's log", func(context.Context) error {
		if !strings.Contains(n.log(), part) {
			return fmt.Errorf("no %q", part)
		}
		return nil
	})
}

func (n *node) object() *v1.Node {
	n.t.Helper()
	object, err := n.admin.CoreV1().Nodes().Get(n.t.Context(), n.Name, metav1.GetOptions{})
	check(n.t, err)
	return object
}

// awaitNode waits until the Node exists and meets the condition.
func (n *node) awaitNode(what string, condition func(*v1.Node) bool) *v1.Node {
	n.t.Helper()
	return n.nodeHistory.await(n.t, "the Node to "+what, func(v version[*v1.Node]) bool { return !v.gone && condition(v.object) })
}

func (n *node) awaitLease(what string, condition func(*coordinationv1.Lease) bool) (lease *coordinationv1.Lease) {
	n.t.Helper()
	eventually(n.t, "the Lease to "+what, func(ctx context.Context) (err error) {
		lease, err = n.admin.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(ctx, n.Name, metav1.GetOptions{})
		if err == nil && !condition(lease) {
			return fmt.Errorf("it is %v", lease)
		}
		return err
	})
	return lease
}

func nodeCondition(node *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.NodeCondition{}
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
