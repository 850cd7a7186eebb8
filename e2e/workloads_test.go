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
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func completeJob(n *harness.Node, pod *v1.Pod, completions int32) {
	n.T.Helper()
	_, err := n.Admin.BatchV1().Jobs(n.Name).Create(n.T.Context(), &batchv1.Job{
		ObjectMeta: harness.Named(pod.Name),
		Spec:       batchv1.JobSpec{Completions: &completions, Parallelism: &completions, Template: template(n, pod, v1.RestartPolicyNever)},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	n.Kubectl("wait", "--for=condition=Complete", "--timeout="+expect.Patience.String(), "job/"+pod.Name)
}

func deploy(n *harness.Node, pod *v1.Pod, replicas int32) {
	n.T.Helper()
	template := template(n, pod, v1.RestartPolicyAlways)
	_, err := n.Admin.AppsV1().Deployments(n.Name).Create(n.T.Context(), &appsv1.Deployment{
		ObjectMeta: harness.Named(pod.Name),
		Spec:       appsv1.DeploymentSpec{Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	n.Kubectl("rollout", "status", "deployment/"+pod.Name)
}

// awaitPodCount waits until the namespace has that many pods, terminating ones included.
func awaitPodCount(n *harness.Node, want int) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprint(want, " pods"), func(context.Context) error {
		count := 0
		for _, v := range n.PodHistory.Latest() {
			if !v.Gone {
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
	n := harness.StartNode(t)
	completeJob(n, n.Pod("sum", "echo $((6 * 7))"), 2)
	expect.Equal(t, "logs", n.Kubectl("logs", "--selector=app=sum"), "42\n42\n")
	for _, v := range n.PodHistory.Latest() {
		expect.Contains(t, "the scheduler's event", n.AwaitEvent(v.Object, "Scheduled").Message, n.Name)
	}
}

func TestDeploymentRollsOutAndScalesDown(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	deploy(n, n.Pod("web", `note "version-$VERSION" $$; `+harness.Idle), 2)
	old := n.PID("version-")
	n.Kubectl("set", "env", "deployment/web", "VERSION=2")
	n.Kubectl("rollout", "status", "deployment/web")
	expect.Equal(t, "new processes", len(n.Notes("version-2", 2)), 2)
	n.AwaitDeath(old)
	n.Kubectl("scale", "deployment/web", "--replicas=0")
	awaitPodCount(n, 0)
}

func TestPitfallUnrunnableDaemonSetStaysPendingWithOneEvent(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	spec := n.Pod("daemon", harness.Idle)
	spec.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	harness.Mount(spec, "host", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.Scratch("")}})
	template := template(n, spec, v1.RestartPolicyAlways)
	_, err := n.Admin.AppsV1().DaemonSets(n.Name).Create(t.Context(), &appsv1.DaemonSet{
		ObjectMeta: harness.Named("daemon"),
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	pod := n.PodHistory.Await(t, "the pod to be refused", func(v harness.Version[*v1.Pod]) bool { return v.Object.Status.Reason != "" })
	expect.Contains(t, "the event", n.AwaitEvent(pod, pod.Status.Reason).Message, "hostPath")

	// Make the agent look at the pod again, and let it get past that.
	n.Patch(pod, `{"metadata": {"annotations": {"poke": "1"}}}`)
	marker := n.Run(n.Pod("marker", harness.Idle))
	n.AwaitEvent(marker, "Started")
	expect.Equal(t, "phase", n.Get(pod).Status.Phase, v1.PodPending)
	expect.Equal(t, "pods ever made", len(n.PodHistory.Latest()), 2)
	warnings := 0
	for _, v := range n.Events.Latest() {
		if e := v.Object; e.InvolvedObject.UID == pod.UID && e.Type == v1.EventTypeWarning && e.Source.Host == n.Name {
			warnings += int(e.Count)
		}
	}
	expect.Equal(t, "warnings", warnings, 1)
}

func TestPitfallManyPodsAtOnceMeetNoRateLimit(t *testing.T) {
	t.Parallel()
	for provider, count := range map[string]int32{"mock": 100, "process": 30} {
		t.Run(provider, func(t *testing.T) {
			t.Parallel()
			n := harness.StartNode(t, "VKUBELET_PROVIDER="+provider, "VKUBELET_PODS=110", "VKUBELET_LOG_LEVEL=trace")
			deploy(n, n.Pod("many", harness.Idle), count)
			n.Kubectl("delete", "deployment/many")
			awaitPodCount(n, 0)
			expect.Equal(t, "pods ever made", len(n.PodHistory.Latest()), int(count))
			// client-go says this of every request that its limiter holds up.
			expect.Lacks(t, "the log", n.AgentLog(), "client-side throttling")
		})
	}
}

func TestMockRunsNothingButReportsTheLifecycle(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_PROVIDER=mock")
	completeJob(n, n.Pod("job", "note ran yes; exit 1"), 1)

	pod := n.Pod("service", "note ran yes")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.Container("init", "note ran yes")}
	pod = n.Run(pod)
	expect.Equal(t, "init container", harness.Ending(harness.StatusOf(pod, "init").State), "Completed 0")
	expect.Equal(t, "has an IP", pod.Status.PodIP != "", true)

	n.Kill()
	n.Start()
	for _, route := range []string{"/containerLogs/%s/service/main", "/exec/%s/service/main?command=true&output=1"} {
		status, body := harness.Request(t, n.As(controlplane.Admin()), http.MethodGet, fmt.Sprintf(route, n.Name))
		expect.Equal(t, route, status, http.StatusNotImplemented)
		expect.Contains(t, route, body, "provider")
	}
	expect.Equal(t, "the container after a restart of the agent", harness.StatusOf(n.Get(pod), "main"), harness.StatusOf(pod, "main"))
	n.Delete(pod)
	expect.Equal(t, "ended before it went", harness.Finished(n.AwaitGone(pod)), true)
	expect.Equal(t, "something ran", exists(n.Scratch("ran")), false)
}
