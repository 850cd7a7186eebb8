package e2e

import (
	"context"
	"fmt"
	"net/http"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

// template leaves it to the scheduler to place the pod, which only this node suits.
func (n *node) template(pod *v1.Pod, restart v1.RestartPolicy) v1.PodTemplateSpec {
	spec := pod.Spec
	spec.NodeName, spec.RestartPolicy = "", restart
	spec.NodeSelector = map[string]string{v1.LabelHostname: n.Name}
	spec.Tolerations = append(spec.Tolerations, v1.Toleration{Key: providerKey, Operator: v1.TolerationOpExists})
	return v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": pod.Name}}, Spec: spec}
}

func (n *node) completeJob(pod *v1.Pod, completions int32) {
	n.t.Helper()
	_, err := n.admin.BatchV1().Jobs(n.Name).Create(n.t.Context(), &batchv1.Job{
		ObjectMeta: named(pod.Name),
		Spec:       batchv1.JobSpec{Completions: &completions, Parallelism: &completions, Template: n.template(pod, v1.RestartPolicyNever)},
	}, metav1.CreateOptions{})
	check(n.t, err)
	n.kubectl("wait", "--for=condition=Complete", "--timeout="+patience.String(), "job/"+pod.Name)
}

func (n *node) deploy(pod *v1.Pod, replicas int32) {
	n.t.Helper()
	template := n.template(pod, v1.RestartPolicyAlways)
	_, err := n.admin.AppsV1().Deployments(n.Name).Create(n.t.Context(), &appsv1.Deployment{
		ObjectMeta: named(pod.Name),
		Spec:       appsv1.DeploymentSpec{Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	}, metav1.CreateOptions{})
	check(n.t, err)
	n.kubectl("rollout", "status", "deployment/"+pod.Name)
}

// awaitPodCount waits until the namespace has that many pods, terminating ones included.
func (n *node) awaitPodCount(want int) {
	n.t.Helper()
	eventually(n.t, fmt.Sprint(want, " pods"), func(context.Context) error {
		count := 0
		for _, v := range n.podHistory.latest() {
			if !v.gone {
				count++
			}
		}
		if count != want {
			return fmt.Errorf("there are %d", count)
		}
		return nil
	})
}

func TestJobIsScheduledAndCompletes(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.completeJob(n.pod("sum", "echo $((6 * 7))"), 2)
	equal(t, "logs", n.kubectl("logs", "--selector=app=sum"), "42\n42\n")
	for _, v := range n.podHistory.latest() {
		contains(t, "the scheduler's event", n.awaitEvent(v.object, "Scheduled").Message, n.Name)
	}
}

func TestDeploymentRollsOutAndScalesDown(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.deploy(n.pod("web", `note "version-$VERSION" $$; `+idle), 2)
	old := n.pid("version-")
	n.kubectl("set", "env", "deployment/web", "VERSION=2")
	n.kubectl("rollout", "status", "deployment/web")
	equal(t, "new processes", len(n.notes("version-2", 2)), 2)
	n.awaitDeath(old)
	n.kubectl("scale", "deployment/web", "--replicas=0")
	n.awaitPodCount(0)
}

func TestPitfallUnrunnableDaemonSetStaysPendingWithOneEvent(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	spec := n.pod("daemon", idle)
	spec.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	mount(spec, "host", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.scratch("")}})
	template := n.template(spec, v1.RestartPolicyAlways)
	_, err := n.admin.AppsV1().DaemonSets(n.Name).Create(t.Context(), &appsv1.DaemonSet{
		ObjectMeta: named("daemon"),
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	}, metav1.CreateOptions{})
	check(t, err)
	pod := n.podHistory.await(t, "the pod to be refused", func(v version[*v1.Pod]) bool { return v.object.Status.Reason != "" })
	contains(t, "the event", n.awaitEvent(pod, pod.Status.Reason).Message, "hostPath")

	// Make the agent look at the pod again, and let it get past that.
	n.patch(pod, `{"metadata": {"annotations": {"poke": "1"}}}`)
	marker := n.run(n.pod("marker", idle))
	n.awaitEvent(marker, "Started")
	equal(t, "phase", n.get(pod).Status.Phase, v1.PodPending)
	equal(t, "pods ever made", len(n.podHistory.latest()), 2)
	warnings := 0
	for _, v := range n.events.latest() {
		if e := v.object; e.InvolvedObject.UID == pod.UID && e.Type == v1.EventTypeWarning && e.Source.Host == n.Name {
			warnings += int(e.Count)
		}
	}
	equal(t, "warnings", warnings, 1)
}

func TestPitfallManyPodsAtOnceMeetNoRateLimit(t *testing.T) {
	t.Parallel()
	for provider, count := range map[string]int32{"mock": 100, "process": 30} {
		t.Run(provider, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, "VKUBELET_PROVIDER="+provider, "VKUBELET_PODS=110", "VKUBELET_LOG_LEVEL=trace")
			n.deploy(n.pod("many", idle), count)
			n.kubectl("delete", "deployment/many")
			n.awaitPodCount(0)
			equal(t, "pods ever made", len(n.podHistory.latest()), int(count))
			// client-go says this of every request that its limiter holds up.
			lacks(t, "the log", n.log(), "client-side throttling")
		})
	}
}

func TestMockRunsNothingButReportsTheLifecycle(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_PROVIDER=mock")
	n.completeJob(n.pod("job", "note ran yes; exit 1"), 1)

	pod := n.pod("service", "note ran yes")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.container("init", "note ran yes")}
	pod = n.run(pod)
	equal(t, "init container", ending(statusOf(pod, "init").State), "Completed 0")
	equal(t, "has an IP", pod.Status.PodIP != "", true)

	n.kill()
	n.start()
	for _, route := range []string{"/containerLogs/%s/service/main", "/exec/%s/service/main?command=true&output=1"} {
		status, body := request(t, n.as(controlplane.Admin()), http.MethodGet, fmt.Sprintf(route, n.Name))
		equal(t, route, status, http.StatusNotImplemented)
		contains(t, route, body, "provider")
	}
	equal(t, "the container after a restart of the agent", statusOf(n.get(pod), "main"), statusOf(pod, "main"))
	n.delete(pod)
	equal(t, "ended before it went", finished(n.awaitGone(pod)), true)
	equal(t, "something ran", exists(n.scratch("ran")), false)
}
