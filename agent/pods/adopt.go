package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const resyncJitter = 0.2

// Adopt takes over what the provider already runs, so that those pods have their
// resources before any other is admitted. Run removes the orphans among
// them. Adopt can be called again after an error.
func (c *Controller) Adopt(ctx context.Context, p provider.Provider) error {
	if !c.HasSynced() {
		return errors.New("cannot adopt pods before the pod watch has synced")
	}
	listed, err := p.List(ctx)
	// To wait for a backend would leave the Node silent, and get its pods evicted.
	unreachable := errors.Is(err, provider.ErrUnreachable)
	if err != nil && !unreachable {
		c.providerFailed(ctx, opList)
		return fmt.Errorf("list the provider's pods: %w", err)
	}
	c.provider = p
	c.adoptListed(listed, unreachable)
	c.static.adopt(listed)
	return nil
}

func (c *Controller) adoptListed(listed []types.UID, unreachable bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range listed {
		if t := c.pods[uid]; t != nil {
			t.inProvider = true
		}
	}
	for uid, t := range c.pods {
		pod := t.observed.pod
		// A standby shares no disk with the agent that submitted the pod, so only the status shows it.
		if provider.SubmissionOf(pod).Stage != "" || unreachable && hasStarted(pod) {
			t.inProvider = true
		}
		if provider.IsTerminal(pod.Status.Phase) {
			continue
		}
		if (t.inProvider || hasStarted(pod)) && !isRefused(pod) && skippedAfterSync(pod) == nil {
			c.nodeOf(pod).ledger.Reserve(recoverAllocation(pod).applyTo(pod))
		}
		if t.observed.gone {
			c.nodeOf(pod).ledger.MarkLeaving(uid)
		}
	}
}

// adoptAgain catches up with what a standalone controller has done since Adopt.
func (c *Controller) adoptAgain(ctx context.Context) {
	if c.opts.StaticPods != nil {
		// Without the list, a static pod that has lost its record is only admitted anew.
		listed, _ := c.provider.List(ctx)
		c.static.adopt(listed)
	}
	if c.api != nil {
		c.adoptRecords()
	}
}

// adoptRecords takes what only the provider knows. The pods that seem to have left the API server
// unseen keep their resources and host ports until they have stopped, so that their replacements wait.
func (c *Controller) adoptRecords() {
	known := provider.KnownPods(c.provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, record := range known {
		pod := record.Pod
		if state := c.pods[pod.UID]; state != nil {
			state.recordedStart = pod.Status.StartTime
			continue
		}
		watched := c.opts.Namespace == "" || c.opts.Namespace == pod.Namespace
		if c.nodeOf(pod) == nil || !watched || record.Status.Finished() {
			continue
		}
		c.departed[pod.UID] = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}, Spec: pod.Spec}
		c.nodeOf(pod).ledger.Reserve(pod)
		c.nodeOf(pod).ledger.MarkLeaving(pod.UID)
	}
}

// keepDeparted is for a pod that the watch has delivered after all. It needs c.mu.
func (c *Controller) keepDeparted(uid types.UID) {
	if pod := c.departed[uid]; pod != nil {
		delete(c.departed, uid)
		c.pods[uid].inProvider = true
		c.nodeOf(pod).ledger.Release(uid)
		c.nodeOf(pod).ledger.Reserve(pod)
	}
}

// hasStarted reports whether an earlier agent admitted the pod.
func hasStarted(pod *v1.Pod) bool {
	return pod.Status.StartTime != nil || pod.Status.Phase == v1.PodRunning
}

// admitInOrder admits the pods that were bound while no agent ran: the static
// ones, and then the others, oldest first. It runs before the workers do.
func (c *Controller) admitInOrder(ctx context.Context) {
	pods := c.Pods()
	rank := func(pod *v1.Pod) int {
		if podspec.IsStatic(pod) {
			return 0
		}
		return 1
	}
	slices.SortFunc(pods, func(a, b *v1.Pod) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	// Sync may refuse these again, and until then they would take resources from the others.
	refused := slices.DeleteFunc(slices.Clone(pods), func(pod *v1.Pod) bool { return !isRefused(pod) })
	for _, pod := range append(slices.DeleteFunc(pods, isRefused), refused...) {
		c.progress.begin(pod.UID)
		if s, found := c.newPodSync(pod.UID); found && !s.mustTerminate() {
			if err := s.admit(ctx); err != nil {
				s.reportError(err)
			}
		}
		c.progress.end(pod.UID)
	}
}

// resync periodically looks for orphans and queues the waiting pods, until ctx ends.
func (c *Controller) resync(ctx context.Context) {
	firstBackoff := wait.Backoff{Duration: time.Second, Factor: 2, Steps: math.MaxInt, Cap: lastRetry}
	backoff := firstBackoff
	for {
		pause := wait.Jitter(c.opts.Resync, resyncJitter)
		if err := c.queueOrphans(ctx); err == nil {
			backoff = firstBackoff
		} else if ctx.Err() == nil {
			if !errors.Is(err, provider.ErrUnreachable) { // the Node's condition reports that
				c.opts.Log.Warn("cannot look for work that has no pod any more; leaving it for now", "error", err)
			}
			if !apierrors.IsForbidden(err) {
				pause = min(pause, backoff.Step())
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			for _, name := range c.opts.NodeNames {
				c.NodeChanged(name)
			}
		}
	}
}

// queueOrphans queues for removal the provider's pods that the API server no longer has.
//
// Absence from the cache is no proof: the cache may be behind, or cover one
// namespace where an earlier agent served all. So this asks the API server.
func (c *Controller) queueOrphans(ctx context.Context) error {
	if c.api == nil {
		return nil
	}
	listed, err := c.provider.List(ctx)
	if err != nil {
		c.providerFailed(ctx, opList)
		return fmt.Errorf("list the provider's pods: %w", err)
	}
	c.mu.Lock()
	unknown := slices.DeleteFunc(slices.Clone(listed), func(uid types.UID) bool { return c.pods[uid] != nil })
	c.mu.Unlock()
	if len(unknown) == 0 {
		return nil
	}
	bound, err := c.api.Bound(ctx)
	if err != nil {
		return err
	}
	// A static pod may have been removed and added again since the list.
	if c.opts.StaticPods != nil {
		for _, pod := range c.opts.StaticPods() {
			bound.Insert(pod.UID)
		}
	}
	graceful := c.opts.AfterOutage != nil && c.opts.AfterOutage()

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range unknown {
		if !bound.Has(uid) && c.pods[uid] == nil {
			pod := cmp.Or(c.departed[uid], &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}})
			delete(c.departed, uid)
			if !graceful {
				pod.DeletionGracePeriodSeconds = new(int64(0))
			}
			podsync.LogFor(c.opts.Log, pod, trace.SpanContext{}).Info("removing work that has no pod any more")
			c.pods[uid] = &podState{source: c.api, inProvider: true, observed: observedPod{pod: pod, gone: true}}
			c.queue.Add(uid)
		}
	}
	return nil
}
