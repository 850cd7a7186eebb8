package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/e2e/child"
)

// cleanUp ends every test, and holds it to what is true of all: statuses only move
// forwards, pods can be deleted, and no process is left.
func (n *node) cleanUp() {
	n.checkPodsOnlyMovedForwards()
	failed := n.t.Failed()
	if failed {
		n.report()
	}
	patienceLeft := patience / 4
	if n.process != nil {
		if err := n.drain(); err != nil {
			n.t.Errorf("deleting the pods: %v", err)
			patienceLeft = 0
		}
		n.process.Stop(15 * time.Second)
	}
	if err := n.Sweep(patienceLeft); err != nil {
		n.t.Error(err)
	}
	if n.t.Failed() && !failed {
		n.report()
	}
	// Not every test has a Node.
	_ = n.admin.CoreV1().Nodes().Delete(context.Background(), n.Name, metav1.DeleteOptions{})
}

func (n *node) drain() error {
	n.proxy.restore()
	if !n.process.Running() {
		process, err := suite.agents.start(n.Agent)
		if err != nil {
			return err
		}
		n.process = process
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	background := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	if err := errors.Join(
		n.admin.AppsV1().Deployments(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.admin.AppsV1().ReplicaSets(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.admin.AppsV1().DaemonSets(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
		n.admin.BatchV1().Jobs(n.Name).DeleteCollection(ctx, background, metav1.ListOptions{}),
	); err != nil {
		return err
	}
	return n.process.Await(ctx, func(ctx context.Context) error { return n.DeletePods(ctx, n.admin) })
}

func (n *node) checkPodsOnlyMovedForwards() {
	last := map[types.UID]*v1.Pod{}
	for _, v := range n.podHistory.all() {
		pod, before := v.object, last[v.object.UID]
		last[pod.UID] = pod
		if before == nil {
			continue
		}
		from, to := before.Status.Phase, pod.Status.Phase
		if from != to && (finished(before) || to == v1.PodPending) {
			n.t.Errorf("pod %s went from %s to %s", pod.Name, from, to)
		}
		for _, old := range slices.Concat(before.Status.InitContainerStatuses, before.Status.ContainerStatuses) {
			if now := statusOf(pod, old.Name).RestartCount; now < old.RestartCount {
				n.t.Errorf("the restart count of %s/%s fell from %d to %d", pod.Name, old.Name, old.RestartCount, now)
			}
		}
	}
}

// report logs what is needed to understand a failure.
func (n *node) report() {
	var text strings.Builder
	pods := n.podHistory.latest()
	for _, v := range pods[:min(len(pods), 12)] {
		status, err := yaml.Marshal(v.object.Status)
		if err != nil {
			status = []byte(err.Error())
		}
		fmt.Fprintf(&text, "--- pod %s (deleting: %t, gone: %t)\n%s", v.object.Name, v.object.DeletionTimestamp != nil, v.gone, status)
	}
	text.WriteString("--- events\n")
	for _, v := range n.events.latest() {
		e := v.object
		fmt.Fprintf(&text, "%s %s %s x%d: %s\n", e.InvolvedObject.Name, e.Type, e.Reason, e.Count, e.Message)
	}
	n.t.Logf("the state of %s:\n%s--- the agent's log\n%s", n.Name, &text, child.Tail(n.Log(), 60))
}
