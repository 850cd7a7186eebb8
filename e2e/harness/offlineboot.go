package harness

import (
	"context"
	"fmt"
	"io"
	"net/http"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// OfflineBoot takes a node through power cuts with no API server, and back online. It runs
// the pods that every provider must treat alike, beside which a test adds its own.
type OfflineBoot struct {
	n     *Node
	boots int

	steady, crashing, deleted, movable, terminating, once *v1.Pod
}

// Pin makes a pod one that comes back offline.
func Pin(pod *v1.Pod) *v1.Pod {
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Tolerations = []v1.Toleration{{Key: v1.TaintNodeUnreachable, Operator: v1.TolerationOpExists}}
	return pod
}

// PrepareOfflineBoot runs the pods, which newPod makes as Node.Pod does.
func (n *Node) PrepareOfflineBoot(newPod func(name, script string) *v1.Pod) *OfflineBoot {
	n.T.Helper()
	const token, exitOnTerm = "var/run/secrets/kubernetes.io/serviceaccount/token", "trap 'exit 0' TERM; "
	terminating := n.Run(Pin(newPod("terminating", "trap 'note terminating term' TERM; note terminating run; idle")))
	n.Notes("terminating", 1)
	n.Delete(terminating)
	n.Notes("terminating", 2)

	once := Pin(newPod("once", exitOnTerm+"note once run; idle"))
	once.Spec.RestartPolicy = v1.RestartPolicyNever
	movable := newPod("movable", exitOnTerm+"note movable run; idle")
	movable.Spec.RestartPolicy = v1.RestartPolicyAlways
	b := &OfflineBoot{
		n: n, terminating: terminating, once: n.Create(once), movable: n.Create(movable),
		steady: n.Create(Pin(newPod("steady", exitOnTerm+"if [ ! -e "+token+" ]; then note steady tokenless; until [ -s "+token+" ]; do sleep 0.2; done; fi; "+
			"note steady token; idle"))),
		crashing: n.Create(Pin(newPod("crashing", exitOnTerm+`note crashing run; await crash; rm "$SCRATCH/crash"; exit 3`))),
		// Its work on the signal outlasts the two seconds that a pod with no grace period gets.
		deleted: n.Create(Pin(newPod("deleted", "trap 'sleep 4; note deleted done; exit 0' TERM; note deleted run; idle"))),
	}
	for name, pod := range map[string]*v1.Pod{"steady": b.steady, "crashing": b.crashing, "deleted": b.deleted, "movable": b.movable, "once": b.once} {
		n.Await(pod, "be Ready", Ready)
		n.Notes(name, 1)
	}
	return b
}

// Boot cuts the API server and the power, calls inTheDark, starts the agent, and waits for the pods that come back.
func (b *OfflineBoot) Boot(inTheDark func()) {
	n := b.n
	n.T.Helper()
	n.Proxy.Cut()
	n.CutPower()
	inTheDark()
	n.Launch()
	b.boots++

	expect.Equal(n.T, "the steady pod's start", n.Notes("steady", 1+b.boots)[b.boots], "tokenless")
	n.Notes("deleted", 1+b.boots)
	n.Notes("crashing", 2*b.boots)
	n.Release("crash")
	n.Notes("crashing", 1+2*b.boots)
	expect.Equal(n.T, "the runs of the pod with the default tolerations", len(n.Notes("movable", 1)), 1)
}

// Reconnect brings the API server back, and checks what the cluster learns of the time away.
func (b *OfflineBoot) Reconnect() {
	n := b.n
	n.T.Helper()
	n.DeleteWithin(b.deleted, 0)
	n.Proxy.Restore()

	expect.Equal(n.T, "what the steady pod saw next", n.Notes("steady", 2+b.boots)[1+b.boots:], []string{"token"})
	expect.Equal(n.T, "the deleted pod's end", n.Notes("deleted", 2+b.boots)[1+b.boots:], []string{"done"})
	b.AwaitRestarts(b.steady, b.boots)
	expect.Equal(n.T, "the crash", Ending(b.AwaitRestarts(b.crashing, 2*b.boots).LastTerminationState), "Error 3")
	b.AwaitRestarts(b.movable, 1)
	n.AwaitGone(b.terminating)
	expect.Equal(n.T, "the terminating pod's life", n.Notes("terminating", 2), []string{"run", "term"})
	expect.Equal(n.T, "the phase of the pod that runs once", n.Await(b.once, "fail", Finished).Status.Phase, v1.PodFailed)
	expect.Equal(n.T, "its runs", len(n.Notes("once", 1)), 1)
	expect.Equal(n.T, "the steady pod's notes", len(n.Notes("steady", 1)), 2+b.boots)
}

// AwaitRestarts waits until the pod is Ready after a restart, checks their count, and returns the main container's status.
func (b *OfflineBoot) AwaitRestarts(pod *v1.Pod, count int) v1.ContainerStatus {
	b.n.T.Helper()
	status := StatusOf(b.n.Await(pod, "report its restarts", func(pod *v1.Pod) bool { return Restarted(pod) && Ready(pod) }), "main")
	expect.Equal(b.n.T, "the restarts of "+pod.Name, int(status.RestartCount), count)
	return status
}

// AwaitPage waits until the address serves the text over HTTP.
func (n *Node) AwaitPage(address, text string) {
	n.T.Helper()
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: expect.Patience / 10}
	expect.Eventually(n.T, "an answer from "+address, func(context.Context) error {
		response, err := client.Get("http://" + address)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		page, err := io.ReadAll(response.Body)
		if err == nil && string(page) != text {
			return fmt.Errorf("got %q", page)
		}
		return err
	})
}
