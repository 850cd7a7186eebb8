package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// fleet is two process nodes, and a mock one that stands for a real node, since it runs anything.
// Their label keeps the DaemonSets off other tests' nodes. The pods are in the embedded node's namespace.
type fleet struct {
	*harness.Node
	real *harness.Node
}

func startFleet(t *testing.T) fleet {
	mock, untainted := harness.NewNode(t, "VKUBELET_PROVIDER=mock"), harness.NewNode(t, "VKUBELET_DISABLE_TAINT=true")
	// The last node is the first to be cleared away, and takes the DaemonSets with it.
	f := fleet{Node: harness.NewNode(t, "VKUBELET_METRICS_ADDR=127.0.0.1:0"), real: mock}
	for _, n := range []*harness.Node{mock, untainted, f.Node} {
		n.Env = append(n.Env, "VKUBELET_NODE_LABELS=fleet="+f.Name)
		n.Start()
	}
	return f
}

func (f fleet) in(t *testing.T) fleet { return fleet{f.In(t), f.real} }

// daemonSet tolerates everything, and updates one node at a time: by maxSurge or by maxUnavailable.
func (f fleet) daemonSet(name string, surges bool) *appsv1.DaemonSet {
	pods := template(f.Node, f.Pod(name, harness.Idle), v1.RestartPolicyAlways)
	pods.Spec.NodeSelector = map[string]string{"fleet": f.Name}
	pods.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	set := &appsv1.DaemonSet{
		ObjectMeta: harness.Named(name),
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: pods.Labels}, Template: pods, MinReadySeconds: 1},
	}
	if surges {
		set.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateDaemonSet{MaxSurge: new(intstr.FromInt32(1)), MaxUnavailable: new(intstr.FromInt32(0))}
	}
	return set
}

func (f fleet) rollOut(set *appsv1.DaemonSet) {
	f.T.Helper()
	_, err := f.Admin.AppsV1().DaemonSets(f.Name).Create(f.T.Context(), set, metav1.CreateOptions{})
	expect.NoError(f.T, err)
	f.Kubectl("rollout", "status", "daemonset/"+set.Name)
}

// podsOf lists those that are not being deleted.
func (f fleet) podsOf(name string) []v1.Pod {
	f.T.Helper()
	list, err := f.Pods.List(f.T.Context(), metav1.ListOptions{LabelSelector: "app=" + name})
	expect.NoError(f.T, err)
	return slices.DeleteFunc(list.Items, func(pod v1.Pod) bool { return pod.DeletionTimestamp != nil })
}

func TestDaemonSetRollouts(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	t.Run("with a node's own rights", func(t *testing.T) {
		for name, surges := range map[string]bool{"unavailable": false, "surge": true} {
			t.Run("a blanket toleration goes on with "+name, func(t *testing.T) {
				t.Parallel()
				f.in(t).goesOn("blanket-"+name, surges)
			})
		}
	})
	if t.Failed() {
		return
	}
	f.showsASkippedPod("blanket-surge")
	t.Run("with the right to read DaemonSets", func(t *testing.T) {
		f.in(t).grantDaemonSets()
		for how, naming := range map[string]func(*v1.PodSpec){
			"toleration": func(spec *v1.PodSpec) {
				spec.Tolerations = append(spec.Tolerations, v1.Toleration{Key: providerKey, Value: "process"})
			},
			"affinity": func(spec *v1.PodSpec) {
				spec.Affinity = &v1.Affinity{NodeAffinity: &v1.NodeAffinity{
					RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
						MatchExpressions: []v1.NodeSelectorRequirement{{Key: providerKey, Operator: v1.NodeSelectorOpIn, Values: []string{"process"}}},
					}}},
				}}
			},
		} {
			for name, surges := range map[string]bool{"unavailable": false, "surge": true} {
				t.Run("a bad update stops by "+how+" with "+name, func(t *testing.T) {
					t.Parallel()
					set := f.daemonSet(how+"-"+name, surges)
					naming(&set.Spec.Template.Spec)
					f.in(t).stopsAfterOneNode(set)
				})
			}
		}
	})
}

func (f fleet) goesOn(name string, surges bool) {
	set := f.daemonSet(name, surges)
	spec := &set.Spec.Template.Spec
	spec.InitContainers = []v1.Container{f.Container("init", "true")}
	spec.Containers[0].SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	f.rollOut(set)
	f.Kubectl("set", "env", "daemonset/"+name, "VERSION=2")
	f.Kubectl("rollout", "status", "daemonset/"+name)

	pods := f.podsOf(name)
	expect.Equal(f.T, "pods", len(pods), 3)
	for _, pod := range pods {
		expect.Contains(f.T, "the variables", fmt.Sprint(pod.Spec.Containers[0].Env), "VERSION")
		expect.Equal(f.T, "skipped on "+pod.Spec.NodeName, harness.Waiting("Skipped")(&pod), pod.Spec.NodeName != f.real.Name)
	}
}

func (f fleet) showsASkippedPod(name string) {
	t, pods := f.T, f.podsOf(name)
	pod := &pods[slices.IndexFunc(pods, func(pod v1.Pod) bool { return pod.Spec.NodeName == f.Name })]
	expect.Equal(t, "kubectl's line", strings.Fields(f.Kubectl("get", "pod", pod.Name, "--no-headers"))[1:4], []string{"0/1", "Skipped", "0"})
	expect.Equal(t, "why it is Ready", harness.PodCondition(pod, v1.PodReady).Reason, "Skipped")
	expect.Contains(t, "the event", f.AwaitEvent(pod, "Skipped").Message, "privileged")
	_, metrics := askHealth(f.Node, "/metrics")
	expect.Lacks(t, "the metrics", metrics, "vkubelet_pod_start_duration_seconds_count")

	f.Kubectl("create", "service", "clusterip", name, "--tcp=80")
	expect.Eventually(t, "the real node's pod alone to be an endpoint", func(context.Context) error {
		nodes := f.Kubectl("get", "endpointslices", "--selector=kubernetes.io/service-name="+name, "--output=jsonpath={..nodeName}")
		if nodes != f.real.Name {
			return fmt.Errorf("the endpoints are on %q", nodes)
		}
		return nil
	})

	// The patch is what the node controller does in an outage.
	f.Kill()
	f.Patch(pod, `{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, "status")
	f.Await(pod, "be marked not Ready", harness.NotReady)
	f.Start()
	f.Await(pod, "be Ready again", harness.Ready)
	f.Kubectl("drain", f.Name, "--ignore-daemonsets")
	f.Kubectl("uncordon", f.Name)

	// Its grace period is an hour. The event of its successor comes after any of its own.
	f.Delete(pod)
	f.AwaitGone(pod)
	f.AwaitEvent(f.PodHistory.Await(t, "its successor", func(v harness.Version[*v1.Pod]) bool {
		return !v.Gone && v.Object.Labels["app"] == name && v.Object.Spec.NodeName == f.Name && v.Object.DeletionTimestamp == nil
	}), "Skipped")
	events := 0
	for _, v := range f.Events.Latest() {
		if e := v.Object; e.InvolvedObject.UID == pod.UID && e.Source.Host == f.Name {
			events += int(e.Count)
		}
	}
	expect.Equal(t, "the node's events", events, 1)
}

func (f fleet) grantDaemonSets() {
	f.Kubectl("apply", "--filename="+filepath.Join(deployDir, "kubernetes", "daemonsets.yaml"))
	node := controlplane.Node(f.Name).Name
	awaitTrue(f.T, "the grant to apply", func() bool {
		return harness.Execute(f.T, f.Command("auth", "can-i", "get", "daemonsets", "--as="+node, "--as-group=system:nodes")).Code == 0
	})
}

func (f fleet) stopsAfterOneNode(set *appsv1.DaemonSet) {
	t, name := f.T, "daemonset/"+set.Name
	f.rollOut(set)
	f.Kubectl("patch", name, `--patch={"spec": {"template": {"spec": {"containers": [{"name": "main", "securityContext": {"privileged": true}}]}}}}`)
	bad := f.PodHistory.Await(t, "a pod to be refused", func(v harness.Version[*v1.Pod]) bool {
		return v.Object.Labels["app"] == set.Name && v.Object.Status.Reason != ""
	})
	expect.Equal(t, "reason", bad.Status.Reason, "UnsupportedField")

	// Have the controller look again, with no delay left that could be what holds it back.
	f.Kubectl("patch", name, `--patch={"spec": {"minReadySeconds": 0}}`)
	f.Kubectl("wait", name, "--for=jsonpath={.status.observedGeneration}=3", "--timeout="+expect.Patience.String())
	updated := 0
	for _, pod := range f.podsOf(set.Name) {
		if pod.Spec.NodeName == f.real.Name {
			continue
		}
		isBad := pod.Spec.Containers[0].SecurityContext != nil
		expect.Equal(t, "pod "+pod.Name+" is Ready", harness.Ready(&pod), !isBad)
		if isBad {
			updated++
			expect.Equal(t, "phase", pod.Status.Phase, v1.PodPending)
		}
	}
	expect.Equal(t, "process nodes that got the bad update", updated, 1)
}
