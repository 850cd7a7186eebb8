package e2e

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestReconnectingSettlesWhatHappenedOnBothSides(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_OFFLINE_PODS=all")
	port := harness.PortOf(harness.Listen(t))
	server := func(script string) *v1.Pod {
		pod := n.Pod("server", script)
		harness.MainOf(pod).Ports = []v1.ContainerPort{{ContainerPort: port, HostPort: port}}
		return pod
	}
	old := server("trap 'note port term; exit 0' TERM; note port old; idle")
	// The hook outlasts the second that an orphan gets.
	harness.MainOf(old).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook("sleep 3; note port hook")}
	old = n.Run(old)
	job := n.Run(n.Pod("job", "note job $$; await end; exit 7"))
	limited := n.Pod("limited", "trap 'exit 0' TERM; note limited $$; idle")
	limited.Spec.ActiveDeadlineSeconds = new(int64(15))
	limited = n.Run(limited)

	restartOffline(n)
	n.DeleteWithin(old, 0)
	replacement := n.Create(server("note port new; " + harness.Idle))
	n.AwaitDeath(n.PID("limited"))
	n.Release("end")
	n.AwaitDeath(n.PID("job"))

	n.Proxy.Restore()
	n.Await(replacement, "be Ready", harness.Ready)
	expect.Equal(t, "the host port's users", n.Notes("port", 4), []string{"old", "hook", "term", "new"})
	expect.Equal(t, "the job's end", endingOf(n.Await(job, "end", harness.Finished)), "Error 7")
	status := n.Await(limited, "end", harness.Finished).Status
	expect.Equal(t, "the limited pod's end", string(status.Phase)+" "+status.Reason, "Failed DeadlineExceeded")
}
