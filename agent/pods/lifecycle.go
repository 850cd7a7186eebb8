package pods

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// stage is how far a pod has come. It only grows, except that a pod which the
// provider refuses before it starts goes back to pendingAdmission.
type stage uint8

const (
	pendingAdmission stage = iota
	syncing                // Sync is called
	terminating            // Stop is called
	finished               // nothing runs; the logs stay until the pod is deleted
	removed                // the provider holds nothing
)

// observedPod is the source's latest copy of a pod.
type observedPod struct {
	pod *v1.Pod
	// gone says that the pod has since been deleted from its source.
	gone bool
	// preempted says that the pod must make room for a static pod.
	preempted bool
}

// podState is what the controller remembers of one pod UID. Controller.mu guards
// observed and startup. The rest belongs to the worker that has the UID from the queue.
type podState struct {
	// source never changes.
	source   source
	observed observedPod
	startup  startup

	stage stage
	// inProvider says that the provider may hold something of the pod.
	inProvider bool
	// recordedStart is the start time in the provider's record, which an outage may have kept from the API server.
	recordedStart *metav1.Time
	// errorReported limits a series of provider errors to one event.
	errorReported bool
	// generation is that of the spec which was last admitted or synced.
	generation int64
	// allocation is what the ledger counts, and what the provider is given.
	allocation allocation
	// status is replaced, never modified, because the status writer shares it.
	status *v1.PodStatus
	// failure fails the pod once it has stopped, however its containers end.
	failure *provider.Rejection
	stopBy  time.Time
	// refusal is why the pod stays Pending. If failAt is set, it fails then.
	refusal *provider.Rejection
	failAt  time.Time
	// daemonTarget is read at most once, for a refused pod that might be skipped.
	daemonTarget daemonSetTarget
	// cancelDeadline ends the wait for activeDeadlineSeconds.
	cancelDeadline context.CancelFunc
}

// podSync is one pass of a worker over one pod.
type podSync struct {
	c     *Controller
	state *podState
	node  *nodeState
	// observedPod is as it was when the pass began.
	observedPod
}

func (c *Controller) newPodSync(uid types.UID) (podSync, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	state := c.pods[uid]
	if state == nil {
		return podSync{}, false
	}
	return podSync{c: c, state: state, node: c.nodeOf(state.observed.pod), observedPod: state.observed}, true
}

// advance takes the pod as far as it can go now. An error is the provider's.
func (s podSync) advance(ctx context.Context) error {
	defer s.timePass(ctx, s.state.stage, time.Now())
	if s.mustTerminate() {
		s.c.abandonStartup(s.pod)
	} else if s.state.stage == pendingAdmission {
		if err := s.admit(ctx); err != nil {
			return err
		}
	}
	if s.state.stage < terminating && (s.mustTerminate() || s.pastDeadline()) {
		s.beginTermination()
	}
	if s.state.stage == syncing {
		if err := s.sync(ctx); err != nil {
			return err
		}
	}
	if s.state.stage == terminating {
		if err := s.stop(ctx); err != nil {
			return err
		}
	}
	if s.state.stage == finished && (s.gone || s.pod.DeletionTimestamp != nil) {
		if err := s.remove(ctx); err != nil {
			return err
		}
	}
	if s.state.stage == removed && s.gone {
		s.c.forget(s.pod.UID)
	}
	return nil
}

// mustTerminate reports whether the pod's source, or its preemption, rules out running it any further.
func (s podSync) mustTerminate() bool {
	return s.gone || s.preempted || s.pod.DeletionTimestamp != nil || provider.IsTerminal(s.pod.Status.Phase)
}

func (s podSync) sync(ctx context.Context) error {
	s.state.generation = s.pod.Generation
	s.resize()
	s.armDeadline(ctx)
	s.state.inProvider = true
	pod := podsync.WithStatus(s.state.allocation.applyTo(s.pod), s.state.status)
	if root := s.c.startSpan(pod.UID); root.IsSampled() {
		ctx = trace.ContextWithSpanContext(ctx, root)
	}
	report, err := s.c.provider.Sync(ctx, pod, s.c.opts.Inputs.For(pod))
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		s.refuse(ctx, rejection)
		return nil
	}
	if err != nil {
		s.c.providerFailed(ctx, opSync)
		return err
	}
	s.state.refusal, s.state.failAt = nil, time.Time{}
	s.publishReport(report)
	return nil
}

func (s podSync) beginTermination() {
	s.log().Debug("stopping pod")
	if s.state.stage == pendingAdmission && hasStarted(s.pod) && !provider.IsTerminal(s.pod.Status.Phase) {
		s.state.inProvider = true
		s.state.allocation = recoverAllocation(s.pod)
	}
	s.failIfPreempted()
	s.state.stage = terminating
	s.setWaiting(false)
}

func (s podSync) stop(ctx context.Context) error {
	if !s.state.inProvider {
		if provider.IsTerminal(s.pod.Status.Phase) {
			s.finish()
		} else {
			s.publishReport(provider.Status{Phase: v1.PodFailed})
		}
		return nil
	}
	// The grace period counts from now, as the API server's clock may disagree with ours.
	if by := time.Now().Add(gracePeriod(s.pod)); s.state.stopBy.IsZero() || by.Before(s.state.stopBy) {
		s.state.stopBy = by
	}
	report, err := s.c.provider.Stop(ctx, podsync.WithStatus(s.state.allocation.applyTo(s.pod), s.previous()), s.state.stopBy)
	if err != nil {
		s.c.providerFailed(ctx, opStop)
		return fmt.Errorf("stop pod: %w", err)
	}
	s.failIfPastDeadline(report)
	if report.Finished() && s.state.failure != nil {
		report.Phase, report.Reason, report.Message = v1.PodFailed, s.state.failure.Reason, s.state.failure.Message
		report.Disrupted = report.Disrupted || report.Reason == reasonPreempting
	}
	s.publishReport(report)
	return nil
}

// publishReport publishes a provider's status. A finished pod frees its resources first,
// because the scheduler may bind another pod as soon as it sees that status.
func (s podSync) publishReport(report provider.Status) {
	if report.Finished() {
		s.finish()
	}
	if s.gone {
		return
	}
	status := compose(s.pod, s.previous(), report, time.Now())
	if s.state.stage == syncing {
		s.describeResize(status, report.ResizeError)
	}
	s.publish(status, report.Settling && !report.Finished())
}

func (s podSync) finish() {
	s.state.stage = finished
	s.setWaiting(false)
	s.release()
}

// release frees the pod's resources, its deadline's timer and the watches of its inputs.
func (s podSync) release() {
	s.disarmDeadline()
	s.c.opts.Inputs.Release(s.pod.UID)
	if s.node.ledger.Release(s.pod.UID) {
		s.c.NodeChanged(s.pod.Spec.NodeName)
	}
}

// remove waits for the final status to be written, as until then the provider
// has the only lasting record of the exit codes.
func (s podSync) remove(ctx context.Context) error {
	if !s.state.source.Flushed(s.pod.UID) {
		return nil
	}
	if s.state.inProvider {
		if err := s.c.provider.Remove(ctx, s.pod.UID); err != nil {
			s.c.providerFailed(ctx, opRemove)
			return fmt.Errorf("remove pod: %w", err)
		}
	}
	s.log().Debug("removed pod")
	s.state.stage = removed
	s.state.source.Delete(s.pod.UID)
	return nil
}

// previous is the status that the next one builds on.
func (s podSync) previous() *v1.PodStatus {
	if s.state.status != nil {
		return s.state.status
	}
	return &s.pod.Status
}

func (s podSync) publish(status *v1.PodStatus, settling bool) {
	if status.Phase != s.previous().Phase {
		s.log().Debug("pod changed phase", "phase", status.Phase)
		if status.Phase == v1.PodRunning {
			s.timeRunning()
		}
	}
	if s.c.opts.WithholdIPs && s.state.source == s.c.api {
		status = withholdIPs(s.pod, s.previous(), status, time.Now())
	}
	s.state.status = status
	s.state.source.SetStatus(s.pod.UID, status, settling)
}

// reportError logs and shows a provider's error, which is retried and never fails the pod.
func (s podSync) reportError(err error) {
	if s.state.errorReported {
		s.log().Debug("the provider failed again", "error", err)
	} else {
		s.log().Warn("the provider failed; retrying", "error", err)
		s.event(true, reasonProviderError, err.Error())
	}
	s.state.errorReported = true
	if s.state.stage == syncing {
		s.publish(composeWaiting(s.pod, s.state.status, reasonProviderError, err.Error(), time.Now()), false)
	}
}

func (s podSync) event(warning bool, reason, message string) {
	if !s.gone {
		s.c.opts.Event(provider.Event{Pod: s.pod, Warning: warning, Reason: reason, Message: message})
	}
}

func (s podSync) log() *slog.Logger {
	return podsync.LogFor(s.c.opts.Log, s.pod, s.c.startSpan(s.pod.UID))
}
