package gateway

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	goodRelayImage    = "VKUBELET_REMOTE_RELAY_IMAGE=" + gatewaysite.Vkubelet
	missingRelayImage = "VKUBELET_REMOTE_RELAY_IMAGE=" + gatewaysite.RegistryAddress + "/missing:1"
)

// relayRig is a cluster node, and its relay's namespace in the remote cluster.
type relayRig struct {
	node
	admin, asAgent kubernetes.Interface
	namespace      string
	services       *harness.History[*v1.Service]
	pods           *harness.History[*v1.Pod]
}

func startRelayRig(t *testing.T, env ...string) relayRig {
	t.Helper()
	r := relayRig{node: node{site.NewClusterNode(t, env...)}}
	remote, err := site.StartRemote(t.Context())
	expect.NoError(t, err)
	// Its policy is about the agent's Services too.
	harness.Succeed(t, exec.CommandContext(t.Context(), harness.Suite.Tools.Kubectl, "--kubeconfig="+remote.Cluster.Kubeconfig, "--cache-dir="+t.TempDir(),
		"apply", "--server-side", "--validate=false", "--filename=../../deploy/kubernetes/remote-load-balancer.yaml"))
	for _, variable := range remote.AgentEnv {
		if path, found := strings.CutPrefix(variable, "VKUBELET_REMOTE_KUBECONFIG="); found {
			config, err := clientcmd.BuildConfigFromFlags("", path)
			expect.NoError(t, err)
			r.asAgent = kubernetes.NewForConfigOrDie(config)
		}
	}
	r.Start()
	r.admin = remote.Cluster.Client
	r.namespace = harness.Record(t, r.admin, &v1.Namespace{}, "namespaces", "", "").Await(t, "the relay's namespace", func(v harness.Version[*v1.Namespace]) bool {
		return harness.Marked(v.Object, r.Name) && harness.Marked(v.Object, "_relay")
	}).Name
	_, err = r.admin.CoreV1().Namespaces().Patch(t.Context(), r.namespace, types.MergePatchType,
		[]byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"restricted"}}}`), metav1.PatchOptions{})
	expect.NoError(t, err)
	r.services = harness.Record(t, r.admin, &v1.Service{}, "services", r.namespace, "")
	r.pods = harness.Record(t, r.admin, &v1.Pod{}, "pods", r.namespace, "")
	return r
}

func (r relayRig) restartWith(variable string) {
	r.T.Helper()
	r.Stop()
	r.Env = append(r.Env, variable)
	r.Start()
}

func (r relayRig) expectDoctorToSay(words string) {
	r.T.Helper()
	expect.Contains(r.T, "the doctor's report", strings.Join(strings.Fields(harness.Execute(r.T, r.Subcommand("doctor")).Stdout), " "), words)
}

func TestRelayFromFirstPodToLast(t *testing.T) {
	long(t)
	t.Parallel()
	r := startRelayRig(t, missingRelayImage)
	r.StartPostgres("db", "true")
	pod := r.waitsForTheImage()
	url := r.exec(pod, "echo $URL").Stdout
	mirror := r.services.Await(t, "a mirror at "+url, func(v harness.Version[*v1.Service]) bool {
		return harness.Marked(v.Object, "db") && url == v.Object.Spec.ClusterIP+":5432\n"
	})
	r.confinesTheAccount(mirror, twinOf(t, pod).Namespace)

	r.Kubectl("patch", "service", "db", "--type=json", `--patch=[{"op":"replace","path":"/spec/ports/0/port","value":6543}]`)
	expect.Eventually(t, "an answer at the new port", func(context.Context) error {
		if result := r.exec(pod, "PGPORT=6543 "+gatewaysite.Query("db")); result.Stdout != "db\n" {
			return fmt.Errorf("%+v", result)
		}
		return nil
	})
	r.Kubectl("patch", "service", "db", "--type=json", `--patch=[{"op":"replace","path":"/spec/ports/0/port","value":5432}]`)

	expect.NoError(t, r.admin.CoreV1().Services(r.namespace).Delete(t.Context(), mirror.Name, metav1.DeleteOptions{}))
	mirror = r.services.Await(t, "the mirror to be back at its address", func(v harness.Version[*v1.Service]) bool {
		return v.Object.UID != mirror.UID && v.Object.Spec.ClusterIP == mirror.Spec.ClusterIP
	})
	r.awaitQuery(pod, "$DB_SERVICE_HOST")

	r.restartWith(missingRelayImage)
	r.awaitQuery(pod, "db")
	r.goesWithItsLastPod(pod, mirror)
}

func (r relayRig) waitsForTheImage() *v1.Pod {
	pod := r.Pod("client", gatewaysite.Idle)
	harness.MainOf(pod).Env = []v1.EnvVar{{Name: "URL", Value: "$(DB_SERVICE_HOST):$(DB_SERVICE_PORT_SQL)"}}
	pod = r.Create(pod)
	r.awaitWarning(pod, "VKUBELET_REMOTE_RELAY_IMAGE")
	r.Await(pod, "wait for the relay", harness.Waiting("RelayNotReady"))
	r.expectDoctorToSay("cannot be pulled")

	r.restartWith(goodRelayImage)
	r.Await(pod, "be ready", harness.Ready)
	r.awaitQuery(pod, "db")
	r.expectDoctorToSay("it serves in the remote namespace")
	return pod
}

func (r relayRig) confinesTheAccount(mirror *v1.Service, podNamespace string) {
	t, ctx, dryRun := r.T, r.T.Context(), []string{metav1.DryRunAll}
	expectForbidden := func(what string, err error, words string) {
		t.Helper()
		if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: %v", what, err)
		}
	}
	for what, change := range map[string]func(*v1.ServiceSpec){
		"externalIPs":   func(s *v1.ServiceSpec) { s.ExternalIPs = []string{"192.0.2.1"} },
		"a node port":   func(s *v1.ServiceSpec) { s.Type = v1.ServiceTypeNodePort },
		"load balancer": func(s *v1.ServiceSpec) { s.Type = v1.ServiceTypeLoadBalancer },
	} {
		wish := mirror.DeepCopy()
		wish.ResourceVersion = ""
		change(&wish.Spec)
		_, err := r.asAgent.CoreV1().Services(r.namespace).Update(ctx, wish, metav1.UpdateOptions{DryRun: dryRun})
		expectForbidden(what, err, "no externalIPs")
	}

	deployments := r.asAgent.AppsV1().Deployments(r.namespace)
	relay, err := deployments.Get(ctx, "relay", metav1.GetOptions{})
	expect.NoError(t, err)
	for what, change := range map[string]func(*appsv1.DeploymentSpec){
		"replicas":    func(s *appsv1.DeploymentSpec) { s.Replicas = new(int32(3)) },
		"a token":     func(s *appsv1.DeploymentSpec) { s.Template.Spec.AutomountServiceAccountToken = nil },
		"a volume":    func(s *appsv1.DeploymentSpec) { s.Template.Spec.Volumes = []v1.Volume{{Name: "scratch"}} },
		"hostNetwork": func(s *appsv1.DeploymentSpec) { s.Template.Spec.HostNetwork = true },
		"root": func(s *appsv1.DeploymentSpec) {
			s.Template.Spec.Containers[0].SecurityContext.RunAsNonRoot = new(false)
		},
	} {
		wish := relay.DeepCopy()
		wish.ResourceVersion = ""
		change(&wish.Spec)
		_, err := deployments.Update(ctx, wish, metav1.UpdateOptions{DryRun: dryRun})
		expectForbidden(what, err, "only Deployment is the relay")
	}

	_, err = r.asAgent.RbacV1().RoleBindings(podNamespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: harness.Named("relay"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "vkubelet-remote-gateway-namespace"},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: "system:serviceaccount:vkubelet:vkubelet"}},
	}, metav1.CreateOptions{DryRun: dryRun})
	expectForbidden("the role among pods", err, "only in a relay's namespace")
}

func (r relayRig) goesWithItsLastPod(pod *v1.Pod, mirror *v1.Service) {
	t := r.T
	r.restartWith("VKUBELET_GATEWAY_EXPORTS=false")
	r.services.Await(t, "the mirror to be held for the pod", func(v harness.Version[*v1.Service]) bool {
		return v.Object.UID == mirror.UID && v.Object.Annotations["virtual-kubelet.io/held-by"] != ""
	})
	r.awaitRefusal(pod, "$DB_SERVICE_HOST")
	later := r.Run(r.Pod("later", gatewaysite.Idle))
	expect.Equal(t, "the later pod's DNS policy", twinOf(t, later).Spec.DNSPolicy, v1.DNSClusterFirst)
	expect.Equal(t, "the pod restarted", harness.Restarted(r.Get(pod)), false)

	r.Delete(pod)
	expect.Eventually(t, "the relay and its Services to go", func(context.Context) error {
		for _, v := range r.services.Latest() {
			if !v.Gone {
				return fmt.Errorf("the Service %s is left", v.Object.Name)
			}
		}
		for _, v := range r.pods.Latest() {
			if !v.Gone {
				return fmt.Errorf("the pod %s is left", v.Object.Name)
			}
		}
		return nil
	})
}

func TestPodsConnectAsTheyStart(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	n.StartPostgres("db", "true")
	n.awaitQuery(n.Run(n.Pod("idle", gatewaysite.Idle)), "db")
	query := gatewaysite.Query("db")
	expect.Equal(t, "a first command's output", n.Output(n.Pod("main", query)), "db\n")

	pod := n.Pod("init", "true")
	pod.Spec.InitContainers = []v1.Container{{Name: "first", Image: gatewaysite.Postgres, Command: harness.Shell(query)}}
	n.Output(pod)

	pod = n.Pod("hook", gatewaysite.Idle)
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook(query + " >>/etc/hosts")}
	expect.Contains(t, "what the hook wrote", n.exec(n.Run(pod), "cat /etc/hosts").Stdout, "\ndb\n")
}

// It taints the one remote node, so it is not parallel.
func TestRelayFollowsPodsToTaintedNodes(t *testing.T) {
	long(t)
	remote, err := site.StartRemote(t.Context())
	expect.NoError(t, err)
	setTaints := func(taints string) {
		_, err := remote.Cluster.Client.CoreV1().Nodes().Patch(context.Background(), gatewaysite.RemoteNode, types.MergePatchType,
			[]byte(`{"spec":{"taints":`+taints+`}}`), metav1.PatchOptions{})
		expect.NoError(t, err)
	}
	setTaints(`[{"key":"gpu","effect":"NoSchedule"}]`)
	defer setTaints("null")
	n := startOffloading(t)
	n.StartPostgres("db", "true")
	pod := n.Pod("client", gatewaysite.Idle)
	pod.Spec.Tolerations = append(pod.Spec.Tolerations, v1.Toleration{Key: "gpu", Operator: v1.TolerationOpExists})
	n.awaitQuery(n.Run(pod), "db")
}
