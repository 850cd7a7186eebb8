package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/monitoring"
)

const (
	deployDir = "../deploy"
	// deployedName names the Node and nearly every object in agent.yaml.
	deployedName, deployedNamespace = "vkubelet-mock", "vkubelet"
	deployedAccount                 = "system:serviceaccount:" + deployedNamespace + ":" + deployedName
)

// deployedAgent stands in for one pod of the Deployment.
type deployedAgent struct {
	*child.Process
	t      *testing.T
	log    string
	health *rest.Config
}

// runDeployed runs the binary with the pod's service account and environment. Its
// volume is a new folder, and its listeners move to free ports on loopback.
func runDeployed(n *harness.Node, pod v1.PodSpec, podIP string) deployedAgent {
	t, container, dir := n.T, pod.Containers[0], n.T.TempDir()
	t.Helper()
	kubeconfig, err := clientcmd.LoadFromFile(n.Kubeconfig())
	expect.NoError(t, err)
	for _, user := range kubeconfig.AuthInfos {
		user.ClientCertificateData, user.ClientKeyData = nil, nil
		user.Token = strings.TrimSpace(n.Kubectl("create", "token", pod.ServiceAccountName, "--namespace="+deployedNamespace))
	}
	expect.NoError(t, clientcmd.WriteToFile(*kubeconfig, filepath.Join(dir, "kubeconfig")))

	cmd := n.Subcommand(container.Args...)
	// The trace level logs each request with its status.
	cmd.Env = []string{"KUBECONFIG=" + filepath.Join(dir, "kubeconfig"), "KUBELET_PORT=0", "VKUBELET_LISTEN_ADDRESS=127.0.0.1", "VKUBELET_LOG_LEVEL=trace"}
	for _, variable := range container.Env {
		value := variable.Value
		switch {
		case variable.ValueFrom != nil:
			expect.Equal(t, "the source of "+variable.Name, variable.ValueFrom.FieldRef.FieldPath, "status.podIP")
			value = podIP
		case variable.Name == "VKUBELET_STATE_DIR":
			expect.Equal(t, "the state directory's parent", filepath.Dir(value), container.VolumeMounts[0].MountPath)
			value = filepath.Join(dir, "state")
		case variable.Name == "VKUBELET_METRICS_ADDR":
			for _, probe := range []*v1.Probe{container.LivenessProbe, container.ReadinessProbe} {
				i := slices.IndexFunc(container.Ports, func(port v1.ContainerPort) bool { return port.Name == probe.HTTPGet.Port.StrVal })
				expect.Equal(t, "where a probe goes", fmt.Sprint(":", container.Ports[i].ContainerPort), value)
			}
			value = "127.0.0.1:0"
		}
		cmd.Env = append(cmd.Env, variable.Name+"="+value)
	}

	a := deployedAgent{t: t, log: filepath.Join(dir, "agent.log")}
	a.Process, err = child.Start(cmd, a.log)
	expect.NoError(t, err)
	t.Cleanup(func() {
		a.Kill()
		log, err := os.ReadFile(a.log)
		expect.NoError(t, err)
		expect.Contains(t, "the agent's log", string(log), "200 OK")
		for line := range strings.Lines(string(log)) {
			expect.Lacks(t, "the agent's log", line, "Forbidden", "forbidden", "level=ERROR")
		}
		if t.Failed() {
			t.Log(child.Tail(a.log, 30))
		}
	})
	a.health = healthAddress(t, a.log)
	return a
}

func (a deployedAgent) passes(probe *v1.Probe) bool {
	a.t.Helper()
	status, _ := harness.Request(a.t, a.health, http.MethodGet, probe.HTTPGet.Path)
	return status == http.StatusOK
}

func canDeployed(n *harness.Node, request ...string) bool {
	n.T.Helper()
	return harness.Execute(n.T, n.Command(append([]string{"auth", "can-i", "--as=" + deployedAccount}, request...)...)).Code == 0
}

// applyAgentManifest returns the pod that the Deployment makes, which has passed the
// namespace's restricted Pod Security level.
func applyAgentManifest(n *harness.Node) v1.PodSpec {
	t := n.T
	t.Helper()
	manifest := "--filename=" + filepath.Join(deployDir, "kubernetes", "agent.yaml")
	harness.Succeed(t, n.Command("apply", "--namespace=", "--warnings-as-errors", manifest))
	t.Cleanup(func() {
		expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(context.Background(), deployedName, metav1.DeleteOptions{}))
	})
	awaitTrue(t, "the rights to apply", func() bool {
		return canDeployed(n, "create", "nodes") && canDeployed(n, "create", "leases", "--namespace="+v1.NamespaceNodeLease) &&
			canDeployed(n, "create", "leases", "--namespace="+deployedNamespace)
	})
	var pods *v1.PodList
	awaitTrue(t, "the Deployment's pod", func() bool {
		var err error
		pods, err = n.Admin.CoreV1().Pods(deployedNamespace).List(t.Context(), metav1.ListOptions{})
		return err == nil && len(pods.Items) > 0
	})
	return pods.Items[0].Spec
}

func TestDeploymentManifestServesANodeAndItsNextPodTakesOver(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t) // For its namespace: its own agent never runs.
	spec := applyAgentManifest(n)
	live, ready := spec.Containers[0].LivenessProbe, spec.Containers[0].ReadinessProbe
	for _, request := range [][]string{
		{"get", "secrets"}, {"create", "serviceaccounts", "--subresource=token"}, {"create", "pods"},
		{"patch", "nodes/another"}, {"update", "leases/another", "--namespace=" + v1.NamespaceNodeLease},
	} {
		expect.Equal(t, fmt.Sprint("may ", request), canDeployed(n, request...), false)
	}
	first := runDeployed(n, spec, "127.0.0.1")
	awaitTrue(t, "the first agent to be ready", func() bool { return first.passes(ready) })

	// mocked is the node as the helpers that make pods see it.
	mocked, renamed := *n, *n.Agent
	renamed.Name, mocked.Agent = deployedName, &renamed
	scheduled := func(name string, restart v1.RestartPolicy) *v1.Pod {
		pod := n.Pod(name, harness.Idle)
		pod.Spec = template(&mocked, pod, restart).Spec
		return pod
	}
	n.SetSecret("password", map[string]string{"password": "hunter2"})
	web := scheduled("web", v1.RestartPolicyAlways)
	harness.Mount(web, "password", harness.SecretVolume("password"))
	web = n.Run(web)

	_, err := n.Admin.BatchV1().Jobs(n.Name).Create(t.Context(), &batchv1.Job{
		ObjectMeta: harness.Named("sum"),
		Spec:       batchv1.JobSpec{Template: template(&mocked, n.Pod("sum", "true"), v1.RestartPolicyNever)},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Kubectl("wait", "--for=condition=Complete", "--timeout="+expect.Patience.String(), "job/sum")

	// A token makes the agent ask for both kinds of review.
	caller := mocked.Anonymous()
	caller.BearerToken = strings.TrimSpace(n.Kubectl("create", "token", "default"))
	n.Kubectl("create", "clusterrolebinding", n.Name, "--clusterrole=system:kubelet-api-admin", "--serviceaccount="+n.Name+":default")
	awaitTrue(t, "the kubelet API to take a token", func() bool {
		status, _ := harness.Request(t, caller, http.MethodGet, "/pods")
		return status == http.StatusOK
	})

	// But for the agent's affinity, this is the pod that was just scheduled.
	twin := scheduled("twin", v1.RestartPolicyAlways)
	twin.Spec.Affinity = spec.Affinity
	n.Await(n.Create(twin), "be unschedulable", func(pod *v1.Pod) bool {
		return harness.PodCondition(pod, v1.PodScheduled).Reason == v1.PodReasonUnschedulable
	})
	mocked.AwaitLease("be renewed", func(lease *coordinationv1.Lease) bool {
		return lease.Spec.RenewTime.Sub(lease.CreationTimestamp.Time).Seconds() > 5
	})

	// A rolling update stops the first pod once the second is ready.
	second := runDeployed(n, spec, "127.0.0.2")
	awaitTrue(t, "the standby to be ready", func() bool {
		if !second.passes(live) {
			t.Fatal("the liveness probe would restart a standby")
		}
		return second.passes(ready)
	})
	first.Stop(expect.Patience)
	adopted := n.Await(web, "have the new host's address", func(pod *v1.Pod) bool { return harness.Ready(pod) && pod.Status.HostIP == "127.0.0.2" })
	expect.Contains(t, "the Node's addresses", fmt.Sprint(mocked.Object().Status.Addresses), "127.0.0.2")
	expect.Equal(t, "the pod's container", harness.StatusOf(adopted, "main"), harness.StatusOf(web, "main"))
	n.Delete(web)
	n.AwaitGone(web)

	harness.Succeed(t, n.Command("apply", "--namespace=", "--filename="+filepath.Join(deployDir, "kubernetes", "pod-inputs.yaml")))
	awaitTrue(t, "the rights of the remote providers", func() bool {
		return canDeployed(n, "watch", "secrets") && canDeployed(n, "create", "serviceaccounts", "--subresource=token")
	})
}

func TestJoinManifestLetsANodeJoinAndRenew(t *testing.T) {
	t.Parallel()
	// The bindings are for every token and node, so the shared cluster must not have them.
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{Tools: harness.Suite.Tools, Dir: t.TempDir()})
	expect.NoError(t, err)
	t.Cleanup(cluster.Stop)
	n := harness.NewNode(t, "KUBECONFIG=", "VKUBELET_PROVIDER=mock")
	n.Kubectl("--kubeconfig="+cluster.Kubeconfig, "apply", "--filename="+filepath.Join(deployDir, "kubernetes", "join.yaml"))

	token, err := cluster.NewToken(t.Context(), "system:bootstrappers:any")
	expect.NoError(t, err)
	expect.NoError(t, controlplane.WriteKubeconfig(n.Kubeconfig(), &rest.Config{
		Host: "https://" + cluster.Address, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: cluster.ServerCA.PEM},
	}))
	n.Env = append(n.Env, "VKUBELET_BOOTSTRAP_KUBECONFIG="+n.Kubeconfig())
	n.Launch()
	expect.Eventually(t, "the node to join", func(ctx context.Context) error { return n.CheckReady(ctx, cluster.Client) })

	// The agent would not ask for months, so the test asks with its credentials.
	config, err := clientcmd.BuildConfigFromFlags("", filepath.Join(n.StateDir(), "pki", "node.kubeconfig"))
	expect.NoError(t, err)
	node, err := kubernetes.NewForConfig(config)
	expect.NoError(t, err)
	issued, err := cluster.Client.CertificatesV1().CertificateSigningRequests().List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	_, err = node.CertificatesV1().CertificateSigningRequests().Create(t.Context(),
		&certificatesv1.CertificateSigningRequest{ObjectMeta: harness.Named("renewal"), Spec: issued.Items[0].Spec}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Kubectl("--kubeconfig="+cluster.Kubeconfig, "wait", "--for=condition=Approved", "--timeout="+expect.Patience.String(), "csr/renewal")
}

func TestAlertsAndDashboardNameOnlyMetricsThatAreServed(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_METRICS_ADDR=127.0.0.1:0")
	n.Run(n.Pod("web", harness.Idle))
	var served string
	awaitTrue(t, "the start to be measured", func() bool {
		_, served = askHealth(n, "/metrics")
		return strings.Contains(served, "vkubelet_pod_start_duration_seconds")
	})

	// The first is Prometheus' own. The tests of standbys, of the Routes gate and of the gateway see the others.
	elsewhere := []string{"up", "vkubelet_leader", "vkubelet_network_available", "vkubelet_routes"}
	for _, read := range []func(string) ([]monitoring.Query, error){monitoring.AlertQueries, monitoring.PanelQueries} {
		queries, err := read(deployDir)
		expect.NoError(t, err)
		expect.Equal(t, "there are queries", len(queries) > 0, true)
		for _, query := range queries {
			expect.Equal(t, query.Owner+" names a metric", len(query.Metrics()) > 0, true)
			for _, name := range query.Metrics() {
				if !slices.Contains(elsewhere, name) && !monitoring.OfGateway(name) && !regexp.MustCompile(`(?m)^`+name+`[{ ]`).MatchString(served) {
					t.Errorf("%s uses %s, which the agent does not serve", query.Owner, name)
				}
			}
		}
	}
}
