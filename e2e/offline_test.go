package e2e

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// restartOffline replaces the agent by one that cannot reach the API server.
func restartOffline(n *harness.Node) {
	n.T.Helper()
	n.Proxy.Cut()
	n.Kill()
	n.Launch()
	awaitRefusals(n)
}

func TestAgentThatRestartsOfflineSupervisesItsPods(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetSecret("vault", map[string]string{"word": "sesame"})
	n.SetConfigMap("settings", map[string]string{"colour": "green"})

	crashing := n.Pod("crashing", `note crashing "$WORD:$(cat settings/colour):$POD_IP"; await crash; rm "$SCRATCH/crash"; exit 3`)
	crashing.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.Mount(crashing, "settings", harness.ConfigMapVolume("settings"))
	harness.MainOf(crashing).Env = append(harness.MainOf(crashing).Env,
		v1.EnvVar{Name: "WORD", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref("vault"), Key: "word"}}},
		v1.EnvVar{Name: "POD_IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}})

	n.Release("healthy")
	unwell := n.Pod("unwell", `touch "$SCRATCH/healthy"; note unwell started; `+harness.Idle)
	unwell.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(unwell).LivenessProbe = probe(fileExists(n.Scratch("healthy")), 1)

	greedy := n.Pod("greedy", "note greedy $$; await grow; head -c 3000000 /dev/zero >data/file; "+harness.Idle)
	harness.Mount(greedy, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("2Mi"))}})

	steady := n.Run(n.Pod("steady", harness.Idle))
	crashing, unwell, greedy = n.Run(crashing), n.Run(unwell), n.Run(greedy)
	first := n.Notes("crashing", 1)[0]
	expect.Equal(t, "the first run's inputs", first, "sesame:green:127.0.0.1")
	n.Notes("unwell", 1)

	restartOffline(n)
	n.Release("crash")
	expect.NoError(t, os.Remove(n.Scratch("healthy")))
	n.Release("grow")
	expect.Equal(t, "the runs' inputs", n.Notes("crashing", 2), []string{first, first})
	n.Notes("unwell", 2)
	n.AwaitDeath(n.PID("greedy"))

	n.Proxy.Restore()
	restartedAndReady := func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) }
	status := harness.StatusOf(n.Await(crashing, "report its restart", restartedAndReady), "main")
	expect.Equal(t, "restarts", status.RestartCount, 1)
	expect.Equal(t, "the earlier run", harness.Ending(status.LastTerminationState), "Error 3")
	n.Await(unwell, "report its restart", restartedAndReady)
	expect.Contains(t, "the event from the time offline", n.AwaitEvent(unwell, "Unhealthy").Message, "Liveness probe failed")
	expect.Equal(t, "the greedy pod's end", n.Await(greedy, "end", harness.Finished).Status.Reason, "Evicted")
	expect.Equal(t, "the steady container", harness.StatusOf(n.Await(steady, "be Ready", harness.Ready), "main"), harness.StatusOf(steady, "main"))
}

func TestAgentThatRestartsOfflineStopsItsPodsWithTheHost(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	systemd := manage(t, n)
	n.Start()
	server := n.Pod("server", "trap 'note server term; exit 0' TERM; note server start; sleep 3600 & wait")
	server.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(server).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook("note server hook")}
	server = n.Run(server)
	n.Notes("server", 1)

	restartOffline(n)
	systemd.setSystemState(t, "stopping")
	n.Stop()
	expect.Equal(t, "the server at the shutdown", n.Notes("server", 3), []string{"start", "hook", "term"})

	systemd.setSystemState(t, "running")
	n.Proxy.Restore()
	n.Start()
	n.Await(server, "come back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
}

func TestPodThatWasDeletedMeanwhileStopsOnceTheAgentIsOnline(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("deleted", "trap 'note deleted term; exit 0' TERM; note deleted start; sleep 3600 & wait"))
	n.Notes("deleted", 1)
	restartOffline(n)
	n.Delete(pod)
	n.Proxy.Restore()
	n.AwaitGone(pod)
	expect.Equal(t, "its life", n.Notes("deleted", 2), []string{"start", "term"})
}
