package kubelet

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"testing"

	v1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestPods(t *testing.T) {
	t.Parallel()
	n := startHome(t)
	for name, check := range map[string]func(*testing.T, *harness.Node){
		"Files": checkFiles, "FullName": checkFullName, "Restarts": checkRestarts, "Streams": checkStreams,
		"Eviction": checkEviction, "RemoteDeletion": checkRemoteDeletion, "Deletion": checkDeletion,
		"Deadline": checkDeadline, "Resize": checkResize, "Events": checkEvents, "Affinity": checkAffinity, "NewAddress": checkNewAddress,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, n.In(t))
		})
	}
}

// One change at a time, since any sync of the pod brings all its volumes up to date.
func checkFiles(t *testing.T, n *harness.Node) {
	pod := newPod(n, "files", idle)
	harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	harness.Mount(pod, "annotation", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		{Path: "value", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.annotations['value']"}},
	}}})
	n.SetConfigMap("config", map[string]string{"value": "first"})
	n.SetSecret("secret", map[string]string{"value": "first"})
	pod = n.Run(pod)
	for _, value := range []string{"second", "third"} {
		for volume, change := range map[string]func(){
			"config":     func() { n.SetConfigMap("config", map[string]string{"value": value}) },
			"secret":     func() { n.SetSecret("secret", map[string]string{"value": value}) },
			"annotation": func() { n.Patch(pod, fmt.Sprintf(`{"metadata": {"annotations": {"value": %q}}}`, value)) },
		} {
			change()
			expect.Eventually(t, "the volume "+volume+" to change", func(context.Context) error {
				if got := n.Kubectl("exec", pod.Name, "--", "cat", "/"+volume+"/value"); got != value {
					return fmt.Errorf("it holds %q, and not %q", got, value)
				}
				return nil
			})
		}
	}
}

func checkRestarts(t *testing.T, n *harness.Node) {
	pod := newPod(n, "restarts", "[ -e /data/ran ] || { touch /data/ran; echo first run; exit 3; }; echo second run; "+idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod = n.Await(n.Create(pod), "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	status := harness.StatusOf(pod, "main")
	expect.Equal(t, "the restart count", status.RestartCount, 1)
	expect.Equal(t, "the last state", harness.Ending(status.LastTerminationState), "Error 3")
	expect.Equal(t, "the logs", n.AwaitLogs(pod, "\n"), "second run\n")
	expect.Equal(t, "--previous", n.Kubectl("logs", "--previous", pod.Name), "first run\n")
}

func checkStreams(t *testing.T, n *harness.Node) {
	pod := newPod(n, "streams", "mkdir /www; echo hello >/www/index.html; httpd -p 8080 -h /www; echo serving; "+harness.EchoScript)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).StdinOnce = true, true
	pod = n.Run(pod)
	follow := n.Command("logs", "--follow", pod.Name)
	logs := harness.Follow(t, follow)
	logs.Await(t, "serving\n")

	expect.Equal(t, "exec", harness.Execute(t, n.Command("exec", pod.Name, "--", "sh", "-c", "echo out; exit 7")),
		harness.Outcome{Stdout: "out\n", Stderr: "command terminated with exit code 7\n", Code: 7})
	harness.Converse(t, n.Command("exec", "--stdin", pod.Name, "--", "sh", "-c", harness.EchoScript))
	harness.UseTerminal(t, n.Command("exec", "--stdin", "--tty", pod.Name, "--", "sh", "-c", harness.TerminalScript))

	forwarded := harness.Forwarded(t, n.Command("port-forward", "--address=127.0.0.1", pod.Name, ":8080"))
	for _, address := range []string{forwarded, net.JoinHostPort(pod.Status.PodIP, "8080")} {
		_, body := harness.Request(t, &rest.Config{Host: "http://" + address, Timeout: expect.Patience}, http.MethodGet, "/")
		expect.Equal(t, "the page at "+address, body, "hello\n")
	}

	// Closing the container's input ends it, and so its log.
	harness.Converse(t, n.Command("attach", "--stdin", pod.Name))
	expect.NoError(t, follow.Wait())
	expect.Contains(t, "the followed log", logs.String(), "got hello\n", "closed\n")
}

// runIdle returns once the pod's shell has set its trap.
func runIdle(n *harness.Node, name string) *v1.Pod {
	n.T.Helper()
	pod := n.Run(newPod(n, name, "trap 'exit 0' TERM; echo trapped; idle"))
	n.AwaitLogs(pod, "trapped")
	return pod
}

// The kubelet calls a pod Succeeded whose containers exit with 0 when they are told to stop.
func expectCutShort(n *harness.Node, pod *v1.Pod, reason string) {
	n.T.Helper()
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(n.T, "the phase", pod.Status.Phase, v1.PodFailed)
	expect.Equal(n.T, "the reason", pod.Status.Reason, reason)
	expect.Equal(n.T, "the container", harness.Ending(harness.StatusOf(pod, "main").State), "Completed 0")
}

func checkEviction(t *testing.T, n *harness.Node) {
	pod := runIdle(n, "evicted")
	twin := twinOf(t, pod)
	expect.NoError(t, remote.Cluster.Client.CoreV1().Pods(twin.Namespace).EvictV1(t.Context(),
		&policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: twin.Namespace, Name: twin.Name}}))
	expectCutShort(n, pod, "Evicted")
}

func checkRemoteDeletion(t *testing.T, n *harness.Node) {
	pod := runIdle(n, "deleted-remotely")
	twin := twinOf(t, pod)
	expect.NoError(t, remote.Cluster.Client.CoreV1().Pods(twin.Namespace).Delete(t.Context(), twin.Name, metav1.DeleteOptions{}))
	expectCutShort(n, pod, "RemotePodDeleted")
}

func checkDeletion(t *testing.T, n *harness.Node) {
	pod := runIdle(n, "deleted")
	n.Delete(pod)
	expect.Equal(t, "the container", harness.Ending(harness.StatusOf(n.AwaitGone(pod), "main").State), "Completed 0")
}

func checkDeadline(t *testing.T, n *harness.Node) {
	pod := runIdle(n, "deadline")
	n.Patch(pod, `{"spec": {"activeDeadlineSeconds": 1}}`)
	expectCutShort(n, pod, "DeadlineExceeded")
	expect.Equal(t, "the logs", n.Logs(pod), "trapped\n")
	n.AwaitEvent(pod, "Killing")
}

func checkResize(t *testing.T, n *harness.Node) {
	pod := newPod(n, "resized", idle)
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("64Mi")}
	pod = n.Patch(n.Run(pod), `{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "96Mi"}}}]}}`, "resize")
	n.Await(pod, "have its new size", func(pod *v1.Pod) bool {
		size := harness.StatusOf(pod, "main").Resources
		return size != nil && size.Limits.Memory().String() == "96Mi" && harness.PodCondition(pod, v1.PodResizeInProgress).Status == ""
	})
	limit := n.Kubectl("exec", pod.Name, "--", "sh", "-c", "cd /sys/fs/cgroup; cat memory.max || cat memory/memory.limit_in_bytes")
	expect.Equal(t, "the container's limit", limit, fmt.Sprintln(96<<20))
}

func checkEvents(t *testing.T, n *harness.Node) {
	pod := n.Create(newPod(n, "events", "true"))
	started := n.AwaitEvent(pod, "Started")
	expect.Equal(t, "the event's type", started.Type, v1.EventTypeNormal)
	expect.Equal(t, "the event's container", started.InvolvedObject.FieldPath, "spec.containers{main}")
	for _, event := range n.Events.All() {
		expect.Lacks(t, "an event's reason", event.Object.Reason, "Scheduled")
	}
}

// The pods name their home node, so only the remote scheduler can hold them back.
func checkAffinity(_ *testing.T, n *harness.Node) {
	leader := map[string]string{"role": "leader"}
	terms := []v1.PodAffinityTerm{{TopologyKey: v1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: leader}}}
	near, first, apart := newPod(n, "near", idle), newPod(n, "leader", harness.Idle), newPod(n, "apart", idle)
	near.Spec.Affinity = &v1.Affinity{PodAffinity: &v1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms}}
	apart.Spec.Affinity = &v1.Affinity{PodAntiAffinity: &v1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms}}
	first.Labels = leader

	near = n.Await(n.Create(near), "wait for the leader", harness.Waiting(v1.PodReasonUnschedulable))
	first = n.Run(first)
	n.Await(near, "be Ready", harness.Ready)
	apart = n.Await(n.Create(apart), "wait for the leader to go", harness.Waiting(v1.PodReasonUnschedulable))
	n.DeleteWithin(first, 1)
	n.Await(apart, "be Ready", harness.Ready)
}
