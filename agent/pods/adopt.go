package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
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

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range listed {
		if t := c.pods[uid]; t != nil {
			t.inProvider = true
		}
	}
	for uid, t := range c.pods {
		pod := t.observed.pod
		// A standby shares no disk with the agent that submitted the pod, so the status must tell.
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
	return nil
}

// hasStarted reports whether an earlier agent admitted the pod.
func hasStarted(pod *v1.Pod) bool {
	return pod.Status.StartTime != nil || pod.Status.Phase == v1.PodRunning
}

// admitInOrder admits the pods that were bound while no agent ran, oldest
// first. It runs before the workers do.
func (c *Controller) admitInOrder(ctx context.Context) {
	pods := c.api.Pods()
	slices.SortFunc(pods, func(a, b *v1.Pod) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	// Sync may refuse these again, and until then they would take the room of the others.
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

// resync looks for orphans, and again at waiting pods, until ctx ends.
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

// queueOrphans has the provider's work removed where it has no pod any more.
//
// Absence from the cache is no proof: the cache may be behind, or cover one
// namespace where an earlier agent served all. So the API server has the last word.
func (c *Controller) queueOrphans(ctx context.Context) error {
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

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range unknown {
		if !bound.Has(uid) && c.pods[uid] == nil {
			c.opts.Log.Info("removing work that has no pod any more", "uid", uid)
			c.pods[uid] = &podState{inProvider: true, observed: observedPod{pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}, gone: true}}
			c.queue.Add(uid)
		}
	}
	return nil
}
