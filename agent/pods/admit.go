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
)

// rereadTimeout keeps a silent API server from holding a worker.
const rereadTimeout = 15 * time.Second

// admit makes the pod active, refuses it, or leaves it parked.
func (w work) admit(ctx context.Context) error {
	if refusal := skippedAfterSync(w.pod); refusal != nil && w.status == nil {
		w.refusal, w.held, w.generation = refusal, true, w.pod.Generation
	}
	// Sync refused this very spec. Another try would only take a share, for a
	// moment, from a pod that can use it.
	if w.refusal != nil && w.held && w.generation == w.pod.Generation {
		w.refuse(ctx, w.refusal)
		return nil
	}
	node := w.c.opts.Node(w.pod.Spec.NodeName)
	if w.status == nil && (w.held || hasStarted(w.pod)) && !awaitsFailure(w.pod) {
		w.held = true
		w.allocation = recoverAllocation(w.pod)
		w.room.ledger.Hold(w.allocation.applyTo(w.pod))
		w.activate(node)
		return nil
	}

	w.beginStart(ctx)
	span := podsync.StepSpan(ctx, w.c.startSpan(w.pod.UID), "admission")
	defer span.End()

	// Parked first, so that a share released meanwhile is not missed.
	w.park(true)
	// The scheduler may have seen a label that our watch has yet to bring.
	if !admission.MatchesLabels(w.pod, node) && w.previous().Reason != admission.ReasonNodeAffinity {
		ctx, cancel := context.WithTimeout(ctx, rereadTimeout)
		defer cancel()
		var err error
		if node, err = w.c.opts.RereadNode(ctx, w.pod.Spec.NodeName); err != nil {
			span.SetStatus(codes.Error, err.Error())
			w.log().Warn("The pod waits, as the Node's labels cannot be read", "err", err)
			return nil
		}
	}
	err := w.c.claimShare(w.pod, node)
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		span.SetStatus(codes.Error, rejection.Reason+": "+rejection.Message)
		if w.c.opts.AwaitRoom && admission.IsShortage(rejection) {
			w.awaitRoom(ctx, rejection)
			return nil
		}
		w.refuse(ctx, rejection)
		return nil
	}
	switch {
	case errors.Is(err, admission.ErrNotYet):
		return nil
	case err != nil:
		return err
	}
	w.park(false)
	w.allocation = allocationOf(w.pod)
	w.activate(node)
	return nil
}

func (c *Controller) claimShare(pod *v1.Pod, node *v1.Node) error {
	if err := admission.Check(pod, admission.OS(node), c.provider); err != nil {
		return err
	}
	if err := admission.Place(pod, node); err != nil {
		return err
	}
	if err := admission.UnderPressure(pod, node); err != nil {
		return err
	}
	return c.roomOf(pod).ledger.Admit(pod, node.Status.Allocatable)
}

func (w work) activate(node *v1.Node) {
	w.log().Debug("Admitted pod")
	w.stage, w.generation = active, w.pod.Generation
	w.status = started(unskipped(w.pod, w.previous(), time.Now()), node, w.c.wallClock())
}

func (w work) park(parked bool) {
	w.c.mu.Lock()
	defer w.c.mu.Unlock()
	if parked {
		w.room.parked.Insert(w.pod.UID)
	} else {
		w.room.parked.Delete(w.pod.UID)
	}
}

// awaitRoom says why a parked pod waits.
func (w work) awaitRoom(ctx context.Context, shortage *provider.Rejection) {
	if w.trySkip(ctx, shortage) {
		return
	}
	status := *unskipped(w.pod, w.previous(), time.Now())
	if status.Reason != shortage.Reason {
		w.event(true, shortage.Reason, shortage.Message)
		status.Reason, status.Message, status.ObservedGeneration = shortage.Reason, "Pod is waiting for room: "+shortage.Message, w.pod.Generation
		w.publish(&status, false)
	}
}
