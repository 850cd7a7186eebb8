package pods

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// stage is how far a pod has come. It only grows, but for a pod that the
// provider refuses before it starts, and that stays Pending.
type stage uint8

const (
	unadmitted stage = iota
	active           // Sync is called
	stopping         // Stop is called
	finished         // nothing runs; the logs stay until the pod is deleted
	removed          // the provider holds nothing
)

// sighting is the latest news of a pod from the API server.
type sighting struct {
	pod  *v1.Pod
	gone bool
}

// tracked is what the controller remembers of one pod UID. Controller.mu guards
// seen and start; the rest belongs to the worker that has the UID from the queue.
type tracked struct {
	seen  sighting
	start start

	stage stage
	// held says that the provider may have something of the pod.
	held bool
	// failing says that the current run of provider errors has had its event.
	failing bool
	// generation is that of the spec which was last admitted or synced.
	generation int64
	// allocation is what the ledger counts, and what the provider is given.
	allocation allocation
	// status is ours; it is replaced, never modified, because the writer shares it.
	status *v1.PodStatus
	// verdict fails the pod once it has stopped, however its containers end.
	verdict *provider.Rejection
	stopBy  time.Time
	// refusal is why the pod stays Pending. If failAt is set, it fails then.
	refusal *provider.Rejection
	failAt  time.Time
	// intent is read at most once, for a refused pod that might be skipped.
	intent intent
	// deadline fires at the end of activeDeadlineSeconds.
	deadline *wallTimer
}

// work is one look at one pod.
type work struct {
	*tracked
	sighting
	c    *Controller
	room *room
}

func (c *Controller) workOn(uid types.UID) (work, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.pods[uid]
	if t == nil {
		return work{}, false
	}
	return work{tracked: t, sighting: t.seen, c: c, room: c.roomOf(t.seen.pod)}, true
}

// advance takes the pod as far as it can go now. An error is the provider's.
func (w work) advance(ctx context.Context) error {
	if w.mustEnd() {
		w.c.abandonStart(w.pod)
	} else if w.stage == unadmitted {
		if err := w.admit(ctx); err != nil {
			return err
		}
	}
	if w.stage < stopping && (w.mustEnd() || w.pastDeadline()) {
		w.beginStop()
	}
	if w.stage == active {
		if err := w.sync(ctx); err != nil {
			return err
		}
	}
	if w.stage == stopping {
		if err := w.stop(ctx); err != nil {
			return err
		}
	}
	if w.stage == finished && (w.gone || w.pod.DeletionTimestamp != nil) {
		if err := w.remove(ctx); err != nil {
			return err
		}
	}
	if w.stage == removed && w.gone {
		w.c.mu.Lock()
		delete(w.c.pods, w.pod.UID)
		w.c.mu.Unlock()
	}
	return nil
}

// mustEnd reports whether the API server rules out running the pod any further.
func (w work) mustEnd() bool {
	return w.gone || w.pod.DeletionTimestamp != nil || provider.IsTerminal(w.pod.Status.Phase)
}

func (w work) sync(ctx context.Context) error {
	w.generation = w.pod.Generation
	w.resize()
	w.armDeadline()
	w.held = true
	pod := podsync.WithStatus(w.allocation.applyTo(w.pod), w.status)
	if root := w.c.startSpan(pod.UID); root.IsSampled() {
		ctx = trace.ContextWithSpanContext(ctx, root)
	}
	report, err := w.c.provider.Sync(ctx, pod, w.c.opts.Inputs.For(pod))
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		w.refuse(ctx, rejection)
		return nil
	}
	if err != nil {
		w.c.providerFailed(ctx, opSync)
		return err
	}
	w.refusal, w.failAt = nil, time.Time{}
	w.accept(report)
	return nil
}

func (w work) beginStop() {
	w.log().Debug("Stopping pod")
	if w.stage == unadmitted && hasStarted(w.pod) && !provider.IsTerminal(w.pod.Status.Phase) {
		w.held, w.allocation = true, recoverAllocation(w.pod)
	}
	w.stage = stopping
	w.park(false)
}

func (w work) stop(ctx context.Context) error {
	if !w.held {
		if provider.IsTerminal(w.pod.Status.Phase) {
			w.finish()
		} else {
			w.accept(provider.Status{Phase: v1.PodFailed})
		}
		return nil
	}
	// Measured on this clock from now, as the server's may disagree with it.
	if by := time.Now().Add(gracePeriod(w.pod)); w.stopBy.IsZero() || by.Before(w.stopBy) {
		w.stopBy = by
	}
	report, err := w.c.provider.Stop(ctx, podsync.WithStatus(w.allocation.applyTo(w.pod), w.previous()), w.stopBy)
	if err != nil {
		w.c.providerFailed(ctx, opStop)
		return fmt.Errorf("stop pod: %w", err)
	}
	w.judgeDeadline(report)
	if report.Finished() && w.verdict != nil {
		report.Phase, report.Reason, report.Message = v1.PodFailed, w.verdict.Reason, w.verdict.Message
	}
	w.accept(report)
	return nil
}

// accept publishes a provider's report. A finished pod gives up its share first,
// because its status invites the scheduler to send another.
func (w work) accept(report provider.Status) {
	if report.Finished() {
		w.finish()
	}
	if w.gone {
		return
	}
	status := compose(w.pod, w.previous(), report, time.Now())
	if w.stage == active {
		w.describeResize(status, report.ResizeError)
	}
	w.publish(status, report.Settling && !report.Finished())
}

func (w work) finish() {
	w.stage = finished
	w.park(false)
	w.release()
}

// release takes back all that the agent lent the pod.
func (w work) release() {
	w.disarmDeadline()
	w.c.opts.Inputs.Release(w.pod.UID)
	if w.room.ledger.Release(w.pod.UID) {
		w.c.NodeChanged(w.pod.Spec.NodeName)
	}
}

// remove waits for the final status to be written, as until then the provider
// has the only lasting record of the exit codes.
func (w work) remove(ctx context.Context) error {
	if !w.c.api.Flushed(w.pod.UID) {
		return nil
	}
	if w.held {
		if err := w.c.provider.Remove(ctx, w.pod.UID); err != nil {
			w.c.providerFailed(ctx, opRemove)
			return fmt.Errorf("remove pod: %w", err)
		}
	}
	w.log().Debug("Removed pod")
	w.stage = removed
	w.c.api.Delete(w.pod.UID)
	return nil
}

// previous is the status that the next one builds on.
func (w work) previous() *v1.PodStatus {
	if w.status != nil {
		return w.status
	}
	return &w.pod.Status
}

func (w work) publish(status *v1.PodStatus, settling bool) {
	if status.Phase != w.previous().Phase {
		w.log().Debug("Pod changed phase", "phase", status.Phase)
	}
	w.status = status
	w.c.api.SetStatus(w.pod.UID, status, settling)
}

// reportError tells of a provider's error, which is retried and never fails the pod.
func (w work) reportError(err error) {
	if w.failing {
		w.log().Debug("The provider failed again", "err", err)
	} else {
		w.log().Warn("The provider failed; retrying", "err", err)
		w.event(true, reasonProviderError, err.Error())
	}
	w.failing = true
	if w.stage == active {
		w.publish(composeWaiting(w.pod, w.status, reasonProviderError, err.Error(), time.Now()), false)
	}
}

func (w work) event(warning bool, reason, message string) {
	if !w.gone {
		w.c.opts.Event(provider.Event{Pod: w.pod, Warning: warning, Reason: reason, Message: message})
	}
}

func (w work) log() *slog.Logger {
	return podsync.LogFor(w.c.opts.Log, w.pod, w.c.startSpan(w.pod.UID))
}
