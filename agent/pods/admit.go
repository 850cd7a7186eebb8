package pods

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/codes"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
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
	if s.c.api == nil {
		s.c.countHeldPorts()
	} else if !podspec.IsStatic(s.pod) && !admission.MatchesLabels(s.pod, node) && s.previous().Reason != admission.ReasonNodeAffinity {
		// The scheduler may have seen a label that our watch has not yet delivered. A static pod has no scheduler.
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
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok && admission.IsShortage(rejection) && podspec.IsStatic(s.pod) {
		err = s.preempt(node, rejection)
	}
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		span.SetStatus(codes.Error, rejection.Reason+": "+rejection.Message)
		if admission.IsShortage(rejection) && (s.c.opts.AwaitRoom || admission.AwaitsDevices(rejection, node)) {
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
	started := s.c.wallClock()
	if s.state.recordedStart != nil {
		started = s.state.recordedStart.Time
	}
	s.state.status = withAdmission(unskipped(s.pod, s.previous(), time.Now()), node, started)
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
