package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// cleanUp ends every test, and holds it to what is true of all: statuses only move
// forwards, pods can be deleted, no process is left, and no race was detected.
func (n *Node) cleanUp() {
	n.checkPodsOnlyMovedForwards()
	failed := n.T.Failed()
	if failed {
		n.Report()
	}
	patienceLeft := expect.Patience / 4
	if n.process != nil {
		if err := n.drain(); err != nil {
			n.T.Errorf("deleting the pods: %v", err)
			patienceLeft = 0
		}
		n.process.Stop(15 * time.Second)
	}
	if n.AfterStop != nil {
		n.AfterStop()
	}
	if err := n.Sweep(patienceLeft); err != nil {
		n.T.Error(err)
	}
	n.checkNoRaces()
	if n.T.Failed() && !failed {
		n.Report()
	}
	// Not every test has a Node.
	_ = n.Admin.CoreV1().Nodes().Delete(context.Background(), n.Name, metav1.DeleteOptions{})
}

func (n *Node) drain() error {
	n.Proxy.Restore()
	if !n.process.Running() {
		process, err := Suite.agents.start(n.Agent)
		if err != nil {
			return err
		}
		n.process = process
	}
	ctx, cancel := context.WithTimeout(context.Background(), expect.Patience)
	defer cancel()
	background := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	if err := errors.Join(
		n.Admin.AppsV1().Deployments(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.Admin.AppsV1().ReplicaSets(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.Admin.AppsV1().DaemonSets(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.Admin.BatchV1().Jobs(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
	); err != nil {
		return err
	}
	return n.process.Await(ctx, func(ctx context.Context) error { return n.DeletePods(ctx, n.Admin) })
}

func (n *Node) checkPodsOnlyMovedForwards() {
	last := map[types.UID]*v1.Pod{}
	for _, v := range n.PodHistory.All() {
		pod, before := v.Object, last[v.Object.UID]
		last[pod.UID] = pod
		if before == nil {
			continue
		}
		from, to := before.Status.Phase, pod.Status.Phase
		if from != to && (Finished(before) || to == v1.PodPending) {
			n.T.Errorf("pod %s went from %s to %s", pod.Name, from, to)
		}
		for _, old := range slices.Concat(before.Status.InitContainerStatuses, before.Status.ContainerStatuses) {
			if now := StatusOf(pod, old.Name).RestartCount; now < old.RestartCount {
				n.T.Errorf("the restart count of %s/%s fell from %d to %d", pod.Name, old.Name, old.RestartCount, now)
			}
		}
	}
}

// checkNoRaces looks for the reports of a binary that was built with -race.
func (n *Node) checkNoRaces() {
	for _, path := range []string{n.Log(), filepath.Join(n.StateDir(), "keeper", "keeper.log")} {
		log, _ := os.ReadFile(path) // Not every test runs an agent or a keeper.
		if _, report, found := strings.Cut(string(log), "WARNING: DATA RACE"); found {
			report, _, _ = strings.Cut(report, "==================")
			n.T.Errorf("%s reports a data race:%s", path, report)
		}
	}
}

// Report logs what is needed to understand a failure.
func (n *Node) Report() {
	var text strings.Builder
	pods := n.PodHistory.Latest()
	for _, v := range pods[:min(len(pods), 12)] {
		status, err := yaml.Marshal(v.Object.Status)
		if err != nil {
			status = []byte(err.Error())
		}
		fmt.Fprintf(&text, "--- pod %s (deleting: %t, gone: %t)\n%s", v.Object.Name, v.Object.DeletionTimestamp != nil, v.Gone, status)
	}
	text.WriteString("--- events\n")
	for _, v := range n.Events.Latest() {
		e := v.Object
		fmt.Fprintf(&text, "%s %s %s x%d: %s\n", e.InvolvedObject.Name, e.Type, e.Reason, e.Count, e.Message)
	}
	n.T.Logf("the state of %s:\n%s--- the agent's log\n%s", n.Name, &text, child.Tail(n.Log(), 60))
}
