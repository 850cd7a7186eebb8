package e2e

import (
	"context"
	"errors"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestRemoteSchedulerHoldsPodsToWhatTheyRequire(t *testing.T) {
	t.Parallel()
	// Two remote nodes make a pool, which two home nodes share.
	pool := "example.com/pool=" + t.Name()
	r := harness.StartRemote(t, "VKUBELET_NODE_LABELS="+pool)
	second := harness.StartRemote(t, "VKUBELET_NODE_LABELS="+pool)
	n, other := r.StartHome("VKUBELET_REMOTE_NODE_SELECTOR="+pool), r.StartHome("VKUBELET_REMOTE_NODE_SELECTOR="+pool)

	selector := func(app string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}
	}
	terms := func(app string) []v1.PodAffinityTerm {
		return []v1.PodAffinityTerm{{TopologyKey: v1.LabelHostname, LabelSelector: selector(app), MatchLabelKeys: []string{"version"}}}
	}
	pod := func(node *harness.Node, app string, edit func(*v1.PodSpec)) *v1.Pod {
		pod := anyPod(n, harness.Idle)
		pod.Labels, pod.Spec.NodeName = map[string]string{"app": app, "version": "1"}, node.Name
		edit(&pod.Spec)
		return pod
	}
	apart := func(spec *v1.PodSpec) {
		spec.Affinity = &v1.Affinity{PodAntiAffinity: &v1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms("web")}}
	}
	near := func(app string) func(*v1.PodSpec) {
		return func(spec *v1.PodSpec) {
			spec.Affinity = &v1.Affinity{PodAffinity: &v1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms(app)}}
		}
	}
	// onFirst waits until a pod runs, and tells on which remote node.
	onFirst := func(pod *v1.Pod) bool {
		pod = n.Await(pod, "be Ready", harness.Ready)
		expect.Eventually(t, "a twin", func(context.Context) error {
			if len(r.Twins(pod))+len(second.Twins(pod)) == 0 {
				return errors.New("none is on record")
			}
			return nil
		})
		return len(r.Twins(pod)) > 0
	}
	awaitUnschedulable := func(pod *v1.Pod, why string) {
		pod = n.Await(pod, "wait for the remote scheduler", harness.Waiting(v1.PodReasonUnschedulable))
		expect.Contains(t, "the reason", pod.Status.Message, why)
	}

	n.Run(pod(n, "web", apart))
	elsewhere, err := n.Admin.CoreV1().Pods(n.Name).Create(t.Context(), pod(other, "web", apart), metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Await(elsewhere, "be Ready", harness.Ready)
	third := n.Create(pod(n, "web", apart))
	awaitUnschedulable(third, "anti-affinity")
	// Left to itself, the remote scheduler would try again after five minutes.
	n.Delete(elsewhere)
	n.Await(third, "take the place of the other node's pod", harness.Ready)
	// The same labels in another namespace are another application.
	namesake := pod(other, "web", apart)
	namesake.Namespace = other.Name
	other.Run(namesake)

	sidecar := n.Create(pod(n, "cache", near("db")))
	awaitUnschedulable(sidecar, "pod affinity")
	anywhere := n.Create(pod(n, "cache", func(spec *v1.PodSpec) {
		near("db")(spec)
		spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution[0].NamespaceSelector = &metav1.LabelSelector{}
	}))
	awaitUnschedulable(anywhere, "pod affinity")
	db := n.Create(pod(n, "db", func(*v1.PodSpec) {}))
	expect.Equal(t, "the node of the pod that must be near", onFirst(sidecar), onFirst(db))
	expect.Equal(t, "the node of the pod that looks in all namespaces", onFirst(anywhere), onFirst(db))

	spread := pod(n, "spread", func(spec *v1.PodSpec) {
		spec.TopologySpreadConstraints = []v1.TopologySpreadConstraint{{
			MaxSkew: 1, TopologyKey: v1.LabelHostname, WhenUnsatisfiable: v1.DoNotSchedule, LabelSelector: selector("spread"), MatchLabelKeys: []string{"version"},
		}}
		near("db")(spec)
	})
	n.Run(spread.DeepCopy())
	awaitUnschedulable(n.Create(spread), "topology spread")
}
