package gateway

import (
	"context"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// awaitQuery waits until the pod gets an answer from the PostgreSQL named db, at host.
func (n node) awaitQuery(pod *v1.Pod, host string) {
	n.T.Helper()
	expect.Eventually(n.T, "an answer from "+host, func(context.Context) error {
		if result := n.exec(pod, gatewaysite.Query(host)); result.Stdout != "db\n" {
			return fmt.Errorf("%+v", result)
		}
		return nil
	})
}

// checkRefused returns nil if psql ran in the pod, and got no connection.
func (n node) checkRefused(pod *v1.Pod, host string) error {
	n.T.Helper()
	if result := n.exec(pod, gatewaysite.Query(host)); result.Code != 2 || !strings.Contains(result.Stderr, "psql: error") {
		return fmt.Errorf("a query of %s gives %+v", host, result)
	}
	return nil
}

func (n node) awaitRefusal(pod *v1.Pod, host string) {
	n.T.Helper()
	expect.Eventually(n.T, "a refusal", func(context.Context) error { return n.checkRefused(pod, host) })
}

// alias is one more Service for the same pods, which is not exported.
func (n node) alias(service *v1.Service, name string) *v1.Service {
	n.T.Helper()
	return n.createService(&v1.Service{ObjectMeta: harness.Named(name), Spec: v1.ServiceSpec{Selector: service.Spec.Selector, Ports: service.Spec.Ports}})
}

func (n node) export(service, scope string) {
	n.T.Helper()
	n.Kubectl("label", "--overwrite", "service", service, gateway.ExportLabel+"="+scope)
}

// remoteOutput runs a script as a tenant of the remote cluster would, in one of its namespaces.
func remoteOutput(t *testing.T, namespace, script string) string {
	t.Helper()
	remote, err := site.StartRemote(t.Context())
	expect.NoError(t, err)
	pods := remote.Cluster.Client.CoreV1().Pods(namespace)
	pod, err := pods.Create(t.Context(), &v1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "stranger-"}, Spec: v1.PodSpec{
		RestartPolicy: v1.RestartPolicyNever,
		Containers:    []v1.Container{{Name: "main", Image: gatewaysite.Postgres, Command: harness.Shell(script)}},
	}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	harness.Record(t, remote.Cluster.Client, &v1.Pod{}, "pods", namespace, "metadata.name="+pod.Name).
		Await(t, "the stranger to finish", func(v harness.Version[*v1.Pod]) bool { return harness.Finished(v.Object) })
	logs, err := pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(t.Context())
	expect.NoError(t, err)
	expect.NoError(t, pods.Delete(t.Context(), pod.Name, metav1.DeleteOptions{}))
	return string(logs)
}

func twinOf(t *testing.T, home *v1.Pod) *v1.Pod {
	t.Helper()
	remote, err := site.StartRemote(t.Context())
	expect.NoError(t, err)
	list, err := remote.Cluster.Client.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{LabelSelector: "virtual-kubelet.io/home-uid=" + string(home.UID)})
	expect.NoError(t, err)
	if len(list.Items) != 1 {
		t.Fatalf("pod %s has %d remote pods", home.Name, len(list.Items))
	}
	return &list.Items[0]
}

func TestOffloadedPodQueriesPostgresAtHome(t *testing.T) {
	t.Parallel()
	n := node{site.NewClusterNode(t, ownPortEnv)}
	db := n.StartPostgres("db", "true")
	private := n.alias(db, "private")
	n.Start()
	pod := n.Run(n.Pod("client", gatewaysite.Idle))
	for _, host := range []string{"db", "db." + n.Name + ".svc.cluster.local", "$DB_SERVICE_HOST"} {
		n.awaitQuery(pod, host)
	}
	variables := strings.Fields(n.exec(pod, "echo $DB_SERVICE_HOST $DB_SERVICE_PORT").Stdout)
	expect.Equal(t, "the port's variable", variables[1:], []string{"5432"})
	expect.NoError(t, n.checkRefused(pod, "private"))
	expect.NoError(t, n.checkRefused(pod, private.Spec.ClusterIP))

	// Even a stranger in the twin's own namespace, who knows the address.
	twin := twinOf(t, pod)
	expect.Equal(t, "the remote pod is in home's range", strings.HasPrefix(twin.Status.PodIP, "10.244.0."), true)
	output := remoteOutput(t, twin.Namespace, fmt.Sprintf(`%s; nc -w 20 %s %d -e true || echo no way to the agent`,
		gatewaysite.Query(variables[0]), n.NAT.IP, ownPort))
	expect.Contains(t, "the stranger's output", output, "psql: error", "no way to the agent")
	t.Log(output)

	n.export("private", "true")
	n.awaitQuery(pod, "private")
	expect.Equal(t, "the pod restarted", harness.Restarted(n.Get(pod)), false)
}

func TestExportsKeepToTheirScope(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	n.StartPostgres("db", "true")
	pod := n.Run(n.Pod("client", gatewaysite.Idle))
	n.awaitQuery(pod, "db")
	address := strings.TrimSpace(n.exec(pod, "echo $DB_SERVICE_HOST").Stdout)

	other := n.Name + "-other"
	n.CreateNamespace(other)
	neighbour, err := n.Admin.CoreV1().Pods(other).Create(t.Context(), n.Pod("neighbour", gatewaysite.Idle), metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Kubectl("wait", "--namespace="+other, "--for=condition=Ready", "--timeout=2m", "pod/neighbour")
	expect.NoError(t, n.checkRefused(neighbour, "db."+n.Name))
	expect.NoError(t, n.checkRefused(neighbour, address))
	expect.Contains(t, "a stranger's output", remoteOutput(t, metav1.NamespaceDefault, gatewaysite.Query(address)), "psql: error")

	n.export("db", "all")
	n.awaitQuery(neighbour, "db."+n.Name)
	n.export("db", "false")
	n.awaitRefusal(pod, address)
	n.awaitRefusal(neighbour, "db."+n.Name)
}

func TestIsolatedServiceMustAdmitTheGateway(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	n.StartPostgres("db", "true")
	pod := n.Run(n.Pod("client", gatewaysite.Idle))
	n.awaitQuery(pod, "db")

	n.isolate("closed", "db")
	n.awaitRefusal(pod, "db")
	n.awaitWarning(pod, "NetworkPolicy")
	n.isolate("gateway", "db", networkingv1.NetworkPolicyPeer{
		NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{v1.LabelMetadataName: gateway.DefaultNamespace}},
	})
	n.awaitQuery(pod, "db")
}
