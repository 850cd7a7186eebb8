package gatewaysite

import (
	"context"
	"fmt"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// Idle is a script that ends at SIGTERM, which a container's first process would otherwise ignore.
const Idle = "trap 'exit 0' TERM; idle"

// Main is harness.Main with the suite's cluster as home.
func (s *Site) Main(m *testing.M, images *registry.Registry) int {
	return harness.Main(m, harness.Options{
		Module:    s.Module,
		Configure: s.Configure,
		Started:   func(binary string) error { return s.Attach(harness.Suite.Cluster, images, binary) },
	})
}

// Node is one test's agent behind a NAT of its own, with a node's credentials.
type Node struct {
	*harness.Node
	NAT  *NAT
	site *Site
}

// NewNode starts the gateway, and prepares a node that links to it. env holds its provider's settings.
func (s *Site) NewNode(t *testing.T, env ...string) *Node {
	t.Helper()
	expect.NoError(t, s.StartGateway(t.Context()))
	nat, err := s.NewNAT()
	expect.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.GatewayLogs())
		}
	})
	n := &Node{Node: harness.NewNode(t, env...), NAT: nat, site: s}
	n.Netns = nat.Netns
	n.Env = append(n.Env, nat.AgentEnv()...)
	n.Env = append(n.Env, fmt.Sprint("VKUBELET_SERVING_CERT_CSR=", s.Strict))
	return n
}

// NewContainerNode is NewNode for the container provider. env is added last.
func (s *Site) NewContainerNode(t *testing.T, env ...string) *Node {
	t.Helper()
	n := s.NewNode(t)
	n.Env = slices.Concat(n.Env, ContainerEnv(n.Dir), n.NAT.AgentEnv(), env)
	return n
}

// NewClusterNode is NewNode for the cluster provider, and starts the remote cluster. env is added last.
func (s *Site) NewClusterNode(t *testing.T, env ...string) *Node {
	t.Helper()
	go func() { _ = s.StartGateway(t.Context()) }() // Meanwhile. NewNode gets the outcome.
	remote, err := s.StartRemote(t.Context())
	expect.NoError(t, err)
	n := s.NewNode(t, remote.AgentEnv...)
	n.Env = append(n.Env, env...)
	expect.NoError(t, n.NAT.Allow(RemoteIP, "6443"))
	return n
}

// Start returns once the Node has room for pods, and the API server reaches its kubelet API.
func (n *Node) Start() {
	n.T.Helper()
	n.Node.Start()
	n.AwaitNode("have room for pods", func(node *v1.Node) bool { return node.Status.Allocatable.Pods().Value() > 0 })
	expect.Eventually(n.T, "the API server to reach the node", func(ctx context.Context) error {
		return n.Admin.CoreV1().RESTClient().Get().Resource("nodes").Name(n.Name).SubResource("proxy", "healthz").Do(ctx).Error()
	})
}

// Pod is harness.Node's, with an image that has Busybox and psql.
func (n *Node) Pod(name, script string) *v1.Pod {
	n.T.Helper()
	expect.NoError(n.T, n.site.PushPostgres(n.T.Context()))
	pod := n.Node.Pod(name, script)
	harness.MainOf(pod).Image = Postgres
	return pod
}

// StartPostgres is Site.StartPostgres in the node's namespace.
func (n *Node) StartPostgres(name, export string) *v1.Service {
	n.T.Helper()
	return n.site.StartPostgres(n.Node, name, export)
}

// RunAtHome runs the pod on HomeNode, in n's namespace, until the test ends. It returns once the pod is Ready.
func RunAtHome(n *harness.Node, pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	pod.Spec.NodeName = HomeNode
	n.T.Cleanup(func() { _ = n.Pods.Delete(context.Background(), pod.Name, *metav1.NewDeleteOptions(1)) }) // The test may have.
	return n.Run(pod)
}

const postgresScript = `
initdb --pgdata=/tmp/data --username=postgres --auth=trust --no-sync --no-locale || exit
echo 'host all all all trust' >>/tmp/data/pg_hba.conf
exec postgres -D /tmp/data -h '*' -k /tmp -F -c cluster_name="$HOSTNAME" -c shared_buffers=16MB`

// StartPostgres runs a PostgreSQL at home, in n's namespace, behind a Service with the port 5432.
// The pod has the label app=name, and export is the value of the Service's export label, if any.
func (s *Site) StartPostgres(n *harness.Node, name, export string) *v1.Service {
	t := n.T
	t.Helper()
	expect.NoError(t, s.PushPostgres(t.Context()))
	pod := n.Pod(name, postgresScript)
	pod.Labels = map[string]string{"app": name}
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(65534))}
	pod.Spec.Volumes = []v1.Volume{{Name: "programs", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: s.postgresDir()}}}}
	main := harness.MainOf(pod)
	main.Image = Postgres
	main.VolumeMounts = []v1.VolumeMount{{Name: "programs", MountPath: s.postgresDir(), ReadOnly: true}}
	main.Env = []v1.EnvVar{{Name: "PATH", Value: "/bin:" + s.postgresDir() + "/bin"}}
	main.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(5432)}}, PeriodSeconds: 1}

	service := &v1.Service{ObjectMeta: harness.Named(name), Spec: v1.ServiceSpec{Selector: pod.Labels, Ports: []v1.ServicePort{{Name: "sql", Port: 5432}}}}
	if export != "" {
		service.Labels = map[string]string{gateway.ExportLabel: export}
	}
	service, err := n.Admin.CoreV1().Services(n.Name).Create(t.Context(), service, metav1.CreateOptions{})
	expect.NoError(t, err)
	RunAtHome(n, pod)
	return service
}

// Query is a command that prints the name that StartPostgres gave to the server at host.
func Query(host string) string {
	return fmt.Sprintf(`PGCONNECT_TIMEOUT=10 psql -h "%s" -U postgres -Atc 'show cluster_name'`, host)
}
