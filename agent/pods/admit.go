package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"go.opentelemetry.io/otel/codes"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// rereadTimeout keeps a silent API server from holding a worker.
const rereadTimeout = 15 * time.Second

// admit admits the pod, refuses it, or leaves it waiting.
func (s podSync) admit(ctx context.Context) error {
	if refusal := skippedAfterSync(s.pod); refusal != nil && s.state.status == nil {
		s.state.refusal = refusal
		s.state.inProvider = true
		s.state.generation = s.pod.Generation
	}
	// Sync has refused this spec. Another try would only take resources, for a
	// moment, from a pod that can use them.
	if s.state.refusal != nil && s.state.inProvider && s.state.generation == s.pod.Generation {
		s.refuse(ctx, s.state.refusal)
		return nil
	}
	node := s.c.opts.Node(s.pod.Spec.NodeName)
	if s.state.status == nil && (s.state.inProvider || hasStarted(s.pod)) && !isRefused(s.pod) {
		s.state.inProvider = true
		s.state.allocation = recoverAllocation(s.pod)
		s.node.ledger.Reserve(s.state.allocation.applyTo(s.pod))
		s.activate(node)
		return nil
	}

	s.beginStartup(ctx)
	span := podsync.StepSpan(ctx, s.c.startSpan(s.pod.UID), "admission")
	defer span.End()

	// The pod is marked first, so that it does not miss resources freed meanwhile.
	s.setWaiting(true)
	// The scheduler may have seen a label that our watch has not yet delivered.
	if !admission.MatchesLabels(s.pod, node) && s.previous().Reason != admission.ReasonNodeAffinity {
		ctx, cancel := context.WithTimeout(ctx, rereadTimeout)
		defer cancel()
		var err error
		if node, err = s.c.opts.RereadNode(ctx, s.pod.Spec.NodeName); err != nil {
			span.SetStatus(codes.Error, err.Error())
			s.log().Warn("the pod waits, as the Node's labels cannot be read", "error", err)
			return nil
		}
	}
	err := s.c.reserveResources(s.pod, node)
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		span.SetStatus(codes.Error, rejection.Reason+": "+rejection.Message)
		if s.c.opts.AwaitRoom && admission.IsShortage(rejection) {
			s.waitForResources(ctx, rejection)
			return nil
		}
		s.refuse(ctx, rejection)
		return nil
	}
	switch {
	case errors.Is(err, admission.ErrNotYet):
		return nil
	case err != nil:
		return err
	}
	s.setWaiting(false)
	s.state.allocation = allocationOf(s.pod)
	s.activate(node)
	return nil
}

func (c *Controller) reserveResources(pod *v1.Pod, node *v1.Node) error {
	if err := admission.Check(pod, admission.OS(node), c.provider); err != nil {
		return err
	}
	if err := admission.CheckPlacement(pod, node); err != nil {
		return err
	}
	if err := admission.CheckPressure(pod, node); err != nil {
		return err
	}
	return c.nodeOf(pod).ledger.Admit(pod, node.Status.Allocatable)
}

func (s podSync) activate(node *v1.Node) {
	s.log().Debug("admitted pod")
	s.state.stage, s.state.generation = syncing, s.pod.Generation
	s.state.status = withAdmission(unskipped(s.pod, s.previous(), time.Now()), node, s.c.wallClock())
}

func (s podSync) setWaiting(waiting bool) {
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	if waiting {
		s.node.waiting.Insert(s.pod.UID)
	} else {
		s.node.waiting.Delete(s.pod.UID)
	}
}

// waitForResources shows in the pod's status why it waits.
func (s podSync) waitForResources(ctx context.Context, shortage *provider.Rejection) {
	if s.trySkip(ctx, shortage) {
		return
	}
	status := *unskipped(s.pod, s.previous(), time.Now())
	if status.Reason != shortage.Reason {
		s.event(true, shortage.Reason, shortage.Message)
		status.Reason = shortage.Reason
		status.Message = "Pod is waiting for room: " + shortage.Message
		status.ObservedGeneration = s.pod.Generation
		s.publish(&status, false)
	}
}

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
