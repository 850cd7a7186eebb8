package harness

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// remoteCluster is a second control plane, which the first test to need it starts.
type remoteCluster struct {
	mu      sync.Mutex
	cluster *controlplane.ControlPlane
	token   string
	err     error
}

func (r *remoteCluster) get(t *testing.T) (cluster *controlplane.ControlPlane, token string) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cluster == nil && r.err == nil {
		r.cluster, r.err = controlplane.Start(t.Context(), controlplane.Options{Tools: Suite.Tools, Dir: filepath.Join(Suite.dir, "remote")})
		expect.NoError(t, r.err)
		r.token = installRemote(t, r.cluster)
	}
	expect.NoError(t, r.err)
	return r.cluster, r.token
}

// installRemote applies the manifest that operators are given, and returns its account's token.
func installRemote(t *testing.T, cluster *controlplane.ControlPlane) string {
	t.Helper()
	credentials, err := cluster.InstallRemote(t.Context(), filepath.Join(Suite.module, "../deploy/kubernetes/remote.yaml"))
	expect.NoError(t, err)
	return credentials.BearerToken
}

func (r *remoteCluster) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cluster != nil {
		r.cluster.Stop()
	}
}

// Remote is one test's share of the second control plane.
type Remote struct {
	// Worker is a node there, with the process provider. Selector picks it alone.
	Worker   *Node
	Selector map[string]string
	// Config has the rights that deploy/kubernetes/remote.yaml gives, and leads through Link.
	Config *rest.Config
	Link   *Proxy
	// Pods are those on the Worker, of any namespace.
	Pods *History[*v1.Pod]
}

// StartRemote returns once the worker is Ready. env holds settings for its agent.
func StartRemote(t *testing.T, env ...string) *Remote {
	t.Helper()
	cluster, token := Suite.remote.get(t)
	return startWorker(t, cluster, token, env)
}

// StartRemoteIn is StartRemote in a control plane of the test's own.
func StartRemoteIn(t *testing.T, cluster *controlplane.ControlPlane, env ...string) *Remote {
	t.Helper()
	return startWorker(t, cluster, installRemote(t, cluster), env)
}

func startWorker(t *testing.T, cluster *controlplane.ControlPlane, token string, env []string) *Remote {
	t.Helper()
	worker := NewNodeIn(t, cluster, append([]string{"VKUBELET_DISABLE_TAINT=true"}, env...)...)
	worker.Start()
	link := NewProxy(t, cluster.Address)
	r := &Remote{
		Worker: worker, Selector: map[string]string{v1.LabelHostname: worker.Name}, Link: link,
		Config: &rest.Config{
			Host: "https://" + link.Address, BearerToken: token,
			TLSClientConfig: rest.TLSClientConfig{CAData: cluster.ServerCA.PEM},
		},
		Pods: Record(t, cluster.Client, &v1.Pod{}, "pods", metav1.NamespaceAll, "spec.nodeName="+worker.Name),
	}
	worker.AwaitNode("lose its taints", func(node *v1.Node) bool { return len(node.Spec.Taints) == 0 })
	return r
}

// NewHome prepares a node of the suite's cluster whose pods run on the Worker.
func (r *Remote) NewHome(env ...string) *Node {
	t := r.Worker.T
	t.Helper()
	kubeconfig := filepath.Join(t.TempDir(), "remote.kubeconfig")
	expect.NoError(t, controlplane.WriteKubeconfig(kubeconfig, r.Config))
	n := NewNode(t, append([]string{
		"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=" + kubeconfig,
		fmt.Sprintf("VKUBELET_REMOTE_NODE_SELECTOR=%s=%s", v1.LabelHostname, r.Worker.Name),
	}, env...)...)
	t.Cleanup(r.Link.Restore) // The node's clean-up, which comes next, needs it.
	return n
}

// StartHome is NewHome, and waits until the Node has room for pods.
func (r *Remote) StartHome(env ...string) *Node {
	r.Worker.T.Helper()
	n := r.NewHome(env...)
	n.Start()
	n.AwaitNode("have room for pods", func(node *v1.Node) bool { return node.Status.Allocatable.Pods().Value() > 0 })
	return n
}

// Twins returns the last version of every remote pod that has ever stood for a home pod.
func (r *Remote) Twins(home *v1.Pod) []Version[*v1.Pod] {
	return slices.DeleteFunc(r.Pods.Latest(), func(v Version[*v1.Pod]) bool { return !Marked(v.Object, string(home.UID)) })
}

// AwaitTwin waits for a home pod's remote pod to meet the condition.
func (r *Remote) AwaitTwin(t *testing.T, home *v1.Pod, what string, condition func(*v1.Pod) bool) *v1.Pod {
	t.Helper()
	return r.Pods.Await(t, "the twin of pod "+home.Name+" to "+what, func(v Version[*v1.Pod]) bool {
		return Marked(v.Object, string(home.UID)) && condition(v.Object)
	})
}

// Marked reports whether a label or an annotation of vkubelet's has the value.
func Marked(object metav1.Object, value string) bool {
	for _, marks := range []map[string]string{object.GetLabels(), object.GetAnnotations()} {
		for key, have := range marks {
			if have == value && strings.Contains(key, "virtual-kubelet.io/") {
				return true
			}
		}
	}
	return false
}
