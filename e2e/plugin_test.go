package e2e

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestPlugin(t *testing.T) {
	t.Parallel()
	example := filepath.Join(t.TempDir(), "example-plugin")
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", example, "./docs/example-plugin")
	build.Dir, build.Env = "..", append(os.Environ(), "CGO_ENABLED=0")
	harness.Succeed(t, build)

	for name, test := range map[string]func(*testing.T, *pluginRig){
		"RunsJobs":                   pluginRunsJobs,
		"CancelsAndRefuses":          pluginCancelsAndRefuses,
		"KeepsDollarsOrRefuses":      pluginKeepsDollarsOrRefuses,
		"RefusesAtApply":             pluginRefusesAtApply,
		"OutageFailsNoPod":           pluginOutageFailsNoPod,
		"SubmitsOnceAfterATimeOut":   pluginSubmitsOnceAfterTimeOut,
		"SubmitsOnceAfterACrash":     pluginSubmitsOnceAfterCrash,
		"SubmitsOnceAfterAFailover":  pluginSubmitsOnceAfterFailover,
		"UnknownOutcomeIsNotRetried": pluginUnknownOutcomeIsNotRetried,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newPluginRig(t, example))
		})
	}
}

func pluginRunsJobs(t *testing.T, n *pluginRig) {
	n.Start()
	n.SetConfigMap("settings", map[string]string{"colour": "green\n"})
	n.SetSecret("login", map[string]string{"password": "sesame\n", "user": "ali"})
	template := n.Pod("", `echo "$WHO"; cat prepared configmaps/*/colour secrets/*/password projected/*/namespace; echo; await end; echo last`)
	template.Spec.InitContainers = []v1.Container{n.Container("init", "echo prepared >prepared")}
	harness.MainOf(template).Env = append(harness.MainOf(template).Env, secretVar("WHO", "login", "user"))
	harness.Mount(template, "settings", harness.ConfigMapVolume("settings"))
	harness.Mount(template, "login", harness.SecretVolume("login"))
	_, err := n.Admin.BatchV1().Jobs(n.Name).Create(t.Context(), &batchv1.Job{
		ObjectMeta: harness.Named("job"), Spec: batchv1.JobSpec{Template: v1.PodTemplateSpec{Spec: template.Spec}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	pod := n.PodHistory.Await(t, "the Job's pod to be Ready", func(v harness.Version[*v1.Pod]) bool { return harness.Ready(v.Object) })

	followed := harness.Follow(t, n.Command("logs", "-f", "-c", "main", pod.Name))
	followed.Await(t, n.Name)
	n.Release("end")
	followed.Await(t, "last\n")
	n.Kubectl("wait", "--for=condition=Complete", "--timeout="+expect.Patience.String(), "job/job")
	pod = n.Get(pod)
	expect.Equal(t, "the init container's end", harness.Ending(harness.StatusOf(pod, "init").State), "Completed 0")
	expect.Equal(t, "the log", n.Logs(pod), "ali\nprepared\ngreen\nsesame\n"+n.Name+"\nlast\n")
	expect.Equal(t, "the log's tail", n.Kubectl("logs", "--tail=1", "-c", "main", pod.Name), "last\n")
	n.wantCreates(pod, 1)

	badInit := n.Pod("bad-init", "true")
	badInit.Spec.InitContainers = []v1.Container{n.Container("init", "exit 4")}
	badInit = n.Create(badInit)
	failed := n.Await(n.Create(n.Pod("failing", "echo sorry; exit 7")), "finish", harness.Finished)
	expect.Equal(t, "the phase", failed.Status.Phase, v1.PodFailed)
	expect.Equal(t, "the end", endingOf(failed), "Error 7")
	expect.Equal(t, "the failed pod's log", n.Logs(failed), "sorry\n")
	badInit = n.Await(badInit, "finish", harness.Finished)
	expect.Equal(t, "the phase after a failed init container", badInit.Status.Phase, v1.PodFailed)
	expect.Equal(t, "its end", harness.Ending(harness.StatusOf(badInit, "init").State), "Error 4")
	expect.Lacks(t, "the agent's log", n.AgentLog(), "sesame")
}

func pluginKeepsDollarsOrRefuses(t *testing.T, n *pluginRig) {
	run := func(name string) *v1.Pod {
		pod := n.Pod(name, `echo "$PASSWORD"`)
		harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, secretVar("PASSWORD", "login", "password"))
		return n.Await(n.Create(pod), "finish", harness.Finished)
	}
	n.Start()
	n.SetSecret("login", map[string]string{"password": "pa$$word"})
	refused := run("refused")
	expect.Equal(t, "the reason", refused.Status.Reason, "UnsupportedField")
	expect.Contains(t, "the message", refused.Status.Message, "VKUBELET_PLUGIN_DIALECT")
	expect.Lacks(t, "the message", refused.Status.Message, "word")
	n.wantCreates(refused, 0)

	n.Kill()
	n.withEnv("VKUBELET_PLUGIN_DIALECT=plain")
	n.Start()
	expect.Equal(t, "the log", n.Logs(run("whole")), "pa$$word\n")
}

func pluginCancelsAndRefuses(t *testing.T, n *pluginRig) {
	n.withEnv("VKUBELET_PLUGIN_DIALECT=plain")
	n.Start()
	pod := n.Run(n.Pod("pod", "note pid $$; "+harness.Idle))
	pid := n.PID("pid")

	status, _ := harness.Request(t, n.As(controlplane.Admin()), http.MethodPost, "/exec/"+n.Name+"/pod/main?command=true&output=1")
	expect.Equal(t, "the answer to exec", status, http.StatusNotImplemented)

	n.Delete(pod)
	if last := n.AwaitGone(pod); !harness.Finished(last) {
		t.Errorf("the pod left as %s", last.Status.Phase)
	}
	n.AwaitDeath(pid)

	refused := n.Pod("refused", "true")
	refused.Spec.InitContainers = []v1.Container{n.Sidecar("sidecar", harness.Idle)}
	refused = n.Await(n.Create(refused), "finish", harness.Finished)
	expect.Equal(t, "the reason", refused.Status.Reason, "UnsupportedField")
	expect.Contains(t, "the message", refused.Status.Message, "spec.initContainers[0].restartPolicy")
	n.wantCreates(refused, 0)
}

func pluginOutageFailsNoPod(t *testing.T, n *pluginRig) {
	unavailable := func(want v1.ConditionStatus) func(*v1.Node) bool {
		return func(node *v1.Node) bool {
			return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status == want
		}
	}
	n.Start()
	running := n.Run(n.Pod("running", "await end; exit 3"))
	before := len(n.NodeHistory.All())

	n.link.Cut()
	node := n.AwaitNode("report the outage", unavailable(v1.ConditionTrue))
	expect.Contains(t, "the condition's message", harness.NodeCondition(node, v1.NodeNetworkUnavailable).Message, "plugin")
	n.Kill()
	n.Start()
	waiting := n.Await(n.Create(n.Pod("waiting", "true")), "say why it waits", func(pod *v1.Pod) bool {
		state := harness.StatusOf(pod, "main").State.Waiting
		return state != nil && state.Message != ""
	})
	if !unavailable(v1.ConditionTrue)(n.Object()) {
		t.Error("the restarted agent does not report the outage")
	}
	if !harness.Ready(n.Get(running)) {
		t.Error("the running pod is no longer Ready")
	}

	n.Release("end")
	n.link.Restore()
	n.AwaitNode("recover", unavailable(v1.ConditionFalse))
	expect.Equal(t, "the running pod's end", endingOf(n.Await(running, "finish", harness.Finished)), "Error 3")
	expect.Equal(t, "the waiting pod's phase", n.Await(waiting, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	n.wantCreates(running, 1)
	n.wantCreates(waiting, 1)
	for _, v := range n.NodeHistory.All()[before:] {
		if ready := harness.NodeCondition(v.Object, v1.NodeReady); ready.Status != v1.ConditionTrue {
			t.Fatalf("the Node was not Ready: %s", ready.Message)
		}
	}
}
