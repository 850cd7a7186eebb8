package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"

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

// runProbed runs a pod whose liveness probe connects to the node's address. After moveNode, only
// the next agent's address answers. It returns the count of the probes that arrive there.
func runProbed(n *harness.Node) (pod *v1.Pod, moveNode func() *atomic.Int32) {
	n.T.Helper()
	old := harness.Listen(n.T)
	pod = n.Pod("probed", "note probed run; "+harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(pod).LivenessProbe = probe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(harness.PortOf(old))}}, 1)
	return n.Run(pod), func() *atomic.Int32 {
		listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.2:", harness.PortOf(old)))
		expect.NoError(n.T, errors.Join(err, old.Close()))
		n.T.Cleanup(func() { _ = listener.Close() })
		n.Env = append(n.Env, "VKUBELET_NODE_IP=127.0.0.2")
		var probes atomic.Int32
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				probes.Add(1)
				_ = conn.Close()
			}
		}()
		return &probes
	}
}

func TestSlowStartupWithAnAPIServerRestartsNothing(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	_, moveNode := runProbed(n)
	deleted := n.Pod("deleted", `note deleted run; await crash; rm "$SCRATCH/crash"; exit 3`)
	deleted.Spec.RestartPolicy = v1.RestartPolicyAlways
	deleted = n.Run(deleted)

	n.Kill()
	n.DeleteWithin(deleted, 0)
	n.Release("crash")
	env := n.Env
	moveNode()
	// At a new address, the agent waits for the Node for longer than this.
	n.Env = append(n.Env, "VKUBELET_STARTUP_TIMEOUT=8s")
	n.RefusesToStart(1, "takes over if no heartbeat comes")
	expect.Equal(t, "the deleted pod's runs", len(n.Notes("deleted", 1)), 1)
	expect.Equal(t, "the probed pod's runs", len(n.Notes("probed", 1)), 1)

	n.Env = env
	n.Start()
}

func TestAgentThatRestartsOfflineProbesItsNewAddress(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod, moveNode := runProbed(n)
	n.Crash()
	probes := moveNode()
	restartOffline(n)
	expect.Eventually(t, "probes at the new address", func(context.Context) error {
		if count := probes.Load(); count < 2 {
			return fmt.Errorf("%d have come", count)
		}
		return nil
	})
	n.Proxy.Restore()
	pod = n.Await(pod, "move", func(pod *v1.Pod) bool { return pod.Status.PodIP == "127.0.0.2" })
	expect.Equal(t, "restarts", harness.StatusOf(pod, "main").RestartCount, 0)
}

func TestContainerRestartsInAnOutageThoughAnEarlierAgentReadItsSecret(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetSecret("vault", map[string]string{"WORD": "sesame"})
	pod := n.Pod("crashing", `note runs "$WORD"; await crash; rm "$SCRATCH/crash"; exit 3`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("vault")}}}
	pod = n.Run(pod)
	n.Crash()
	n.Start()
	// The old pod is synced before a new one has run.
	n.Run(n.Pod("later", harness.Idle))

	n.Proxy.Cut()
	n.Release("crash")
	expect.Equal(t, "the runs' inputs", n.Notes("runs", 2), []string{"sesame", "sesame"})

	n.Proxy.Restore()
	n.Await(pod, "report its restart", harness.Restarted)
	n.SetSecret("vault", map[string]string{"WORD": "barley"})
	n.Release("crash")
	expect.Equal(t, "the next run's inputs", n.Notes("runs", 3)[2], "barley")
}
