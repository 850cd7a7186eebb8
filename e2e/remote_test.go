package e2e

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestRemoteProviderKeepsTheContract(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	settings := &cluster.Settings{Kubeconfig: "remote", NodeSelector: r.Selector}
	settings.Complete(provider.AgentSettings{LoadKubeconfig: func(string) (*rest.Config, error) { return r.Config, nil }}, nil)
	providertest.Run(t, settings.Open, providertest.Options{Runs: true, Durable: true})
}

func TestRemoteRunsWorkloads(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()

	completeJob(n, n.Pod("sum", "echo $((6 * 7))"), 2)
	expect.Equal(t, "the Job's logs", n.Kubectl("logs", "--selector=app=sum"), "42\n42\n")
	deploy(n, n.Pod("web", "note web $$; "+harness.Idle), 2)
	pid := n.PID("web")
	failed := n.Await(n.Create(n.Pod("failing", "exit 7")), "finish", harness.Finished)
	expect.Equal(t, "a failure", fmt.Sprint(failed.Status.Phase, " ", endingOf(failed)), "Failed Error 7")

	sick := n.Pod("sick", harness.Idle)
	harness.MainOf(sick).ReadinessProbe = probe(v1.ProbeHandler{Exec: harness.Hook("echo no database; exit 1").Exec}, 1)
	sick = n.Create(sick)
	expect.Equal(t, "the type of the Started event", n.AwaitEvent(sick, "Started").Type, v1.EventTypeNormal)
	event := n.AwaitEvent(sick, "Unhealthy")
	expect.Equal(t, "the event's type", event.Type, v1.EventTypeWarning)
	expect.Equal(t, "the event's container", event.InvolvedObject.FieldPath, "spec.containers{main}")
	expect.Contains(t, "the event", event.Message, "no database")
	expect.Equal(t, "the sick pod is Ready", harness.Ready(n.Await(sick, "run", harness.Running("main"))), false)

	namespace := r.AwaitTwin(t, failed, "finish", harness.Finished).Namespace
	for _, v := range n.PodHistory.Latest() {
		twins := r.Twins(v.Object)
		if len(twins) != 1 {
			t.Fatalf("pod %s has had %d remote pods", v.Object.Name, len(twins))
		}
		expect.Equal(t, "the namespace of "+twins[0].Object.Name, twins[0].Object.Namespace, namespace)
	}
	n.Kubectl("delete", "deployments,jobs,pods", "--all", "--wait=false")
	awaitPodCount(n, 0)
	n.AwaitDeath(pid)
	awaitRemoteClean(r, namespace)
}

func TestRemoteNamespacesBelongToOneNodeAndSourceWhateverTheNames(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n, other := r.StartHome(), r.StartHome()
	long := func(length int, end string) string {
		return n.Name + strings.Repeat("x", length-len(n.Name)-len(end)) + end
	}
	first, second := long(63, "a"), long(63, "b")
	n.CreateNamespace(first)
	n.CreateNamespace(second)

	remoteNamespaces := map[string]int{}
	for _, c := range []struct {
		node            *harness.Node
		namespace, name string
	}{{n, first, long(253, ".a")}, {n, first, long(253, ".b")}, {n, second, long(253, ".a")}, {other, first, "short"}} {
		secret := &v1.Secret{ObjectMeta: harness.Named(c.name), StringData: map[string]string{"key": c.namespace + c.name}}
		_, err := n.Admin.CoreV1().Secrets(c.namespace).Create(t.Context(), secret, metav1.CreateOptions{})
		expect.NoError(t, err)
		pod := c.node.Pod(c.name, "cat secret/key")
		harness.Mount(pod, "secret", harness.SecretVolume(c.name))
		pod, err = n.Admin.CoreV1().Pods(c.namespace).Create(t.Context(), pod, metav1.CreateOptions{})
		expect.NoError(t, err)
		n.Kubectl("wait", "--namespace="+c.namespace, "--for=jsonpath={.status.phase}=Succeeded", "--timeout="+expect.Patience.String(), "pod/"+c.name)
		expect.Equal(t, "the pod's own Secret", n.Kubectl("logs", "--namespace="+c.namespace, c.name), c.namespace+c.name)
		remoteNamespaces[r.AwaitTwin(t, pod, "finish", harness.Finished).Namespace]++
	}
	expect.Equal(t, "remote namespaces", len(remoteNamespaces), 3)
}

func TestRemoteRefusesWhatCannotCross(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()
	for field, edit := range map[string]func(*v1.Pod){
		"spec.hostNetwork": func(pod *v1.Pod) { pod.Spec.HostNetwork = true },
		"spec.hostPID":     func(pod *v1.Pod) { pod.Spec.HostPID = true },
		"spec.hostIPC":     func(pod *v1.Pod) { pod.Spec.HostIPC = true },
		"spec.containers[0].securityContext.privileged": func(pod *v1.Pod) {
			harness.MainOf(pod).SecurityContext = &v1.SecurityContext{Privileged: new(true)}
		},
		"spec.volumes[0].hostPath": func(pod *v1.Pod) {
			harness.Mount(pod, "host", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.Scratch("")}})
		},
		"spec.volumes[0].persistentVolumeClaim": func(pod *v1.Pod) {
			harness.Mount(pod, "data", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}})
		},
	} {
		pod := anyPod(n, "true")
		edit(pod)
		expect.Contains(t, "the refusal", refused(n, pod).Message, field)
	}

	n.Stop()
	n.Env = append(n.Env, "VKUBELET_REMOTE_ALLOW_HOST_ACCESS=true")
	n.Start()
	allowed := n.Pod("allowed", harness.Idle)
	allowed.Spec.HostNetwork = true
	expect.Equal(t, "the twin's hostNetwork", r.AwaitTwin(t, n.Run(allowed), "be Ready", harness.Ready).Spec.HostNetwork, true)
	expect.Equal(t, "remote pods ever placed", len(r.Pods.Latest()), 1)
}

func TestRemoteAllocatableIsWhatIsFreeThereOrOurs(t *testing.T) {
	t.Parallel()
	const gpu = "example.com/gpu"
	r := harness.StartRemote(t, "VKUBELET_CPU=7", "VKUBELET_PODS=20", "VKUBELET_EXTENDED_RESOURCES="+gpu+"=4")
	n := r.StartHome()
	room := func(node *v1.Node) string {
		have := node.Status.Allocatable
		return fmt.Sprint(have.Cpu(), " CPUs, ", have.Name(gpu, resource.DecimalSI), " GPUs, ", have.Pods(), " pods")
	}
	awaitRoom := func(want string) {
		t.Helper()
		n.AwaitNode("offer "+want, func(node *v1.Node) bool { return room(node) == want })
	}
	using := func(pod *v1.Pod, cpus, gpus string) *v1.Pod {
		list := v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpus), gpu: resource.MustParse(gpus)}
		harness.MainOf(pod).Resources = v1.ResourceRequirements{Requests: list, Limits: list}
		return pod
	}
	const empty, shared = "7 CPUs, 4 GPUs, 20 pods", "5 CPUs, 3 GPUs, 19 pods"
	awaitRoom(empty)
	start := len(n.NodeHistory.All())

	n.Run(scheduled(n, using(n.Pod("ours", harness.Idle), "3", "2")))
	r.Worker.Run(using(r.Worker.Pod("theirs", "await done"), "2", "1"))
	awaitRoom(shared)
	r.Worker.Release("done")
	awaitRoom(empty)
	n.Run(scheduled(n, using(n.Pod("rest", harness.Idle), "4", "2")))
	for _, v := range n.NodeHistory.All()[start:] {
		if got := room(v.Object); got != empty && got != shared {
			t.Errorf("the Node once offered %s", got)
		}
	}
}
