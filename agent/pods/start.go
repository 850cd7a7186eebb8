package pods

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// longestTrace ends the trace of a pod that is stuck, so that it gets exported
// and its retries stop adding to it.
const longestTrace = 10 * time.Minute

// outcome is how the trace of a start ended.
type outcome string

const (
	outcomeReady     outcome = "ready"
	outcomeSucceeded outcome = "succeeded"
	outcomeFailed    outcome = "failed"
	outcomeSkipped   outcome = "skipped"
	outcomeDeleted   outcome = "deleted"
	outcomeTimeout   outcome = "timeout"
	outcomeAgentExit outcome = "agent stopped"
)

// start follows a pod from first sight until the API server has it Ready.
// Controller.mu guards it.
type start struct {
	seenAt time.Time
	// begun is never set for a pod that an earlier agent started.
	begun, over bool
	// root is nil unless the start is being traced.
	root    trace.Span
	timeout *time.Timer
}

// beginStart waits for admission, as only then is a new pod told from an adopted one.
func (w work) beginStart(ctx context.Context) {
	w.c.mu.Lock()
	defer w.c.mu.Unlock()
	s := &w.start
	if s.begun {
		return
	}
	s.begun = true
	_, root := w.c.tracer.Start(ctx, "pod start", trace.WithNewRoot(), trace.WithTimestamp(s.seenAt))
	if !root.IsRecording() {
		return
	}
	root.SetAttributes(
		attribute.String("k8s.namespace.name", w.pod.Namespace),
		attribute.String("k8s.pod.name", w.pod.Name),
		attribute.String("k8s.pod.uid", string(w.pod.UID)),
	)
	s.root = root
	s.timeout = time.AfterFunc(longestTrace, func() {
		w.c.mu.Lock()
		defer w.c.mu.Unlock()
		s.endTrace(outcomeTimeout, "not Ready after "+longestTrace.String())
	})
}

func (s *start) endTrace(how outcome, failure string) {
	if s.root == nil {
		return
	}
	s.timeout.Stop()
	s.root.SetAttributes(attribute.String("vkubelet.outcome", string(how)))
	if failure != "" {
		s.root.SetStatus(codes.Error, failure)
	}
	s.root.End()
	s.root, s.timeout = nil, nil
}

// startSpan returns the root of the pod's trace while that lasts, and else the zero value.
func (c *Controller) startSpan(uid types.UID) trace.SpanContext {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.pods[uid]; t != nil && t.start.root != nil {
		return t.start.root.SpanContext()
	}
	return trace.SpanContext{}
}

// written ends the start once the API server has a status that settles it.
func (c *Controller) written(ctx context.Context, pod *v1.Pod) {
	switch {
	case provider.IsTerminal(pod.Status.Phase):
		c.abandonStart(pod)
	case isSkipped(&pod.Status):
		c.endStart(pod.UID, outcomeSkipped, "")
	case conditionStatus(&pod.Status, v1.PodReady) == v1.ConditionTrue:
		root := c.startSpan(pod.UID)
		if took, ended := c.endStart(pod.UID, outcomeReady, ""); ended {
			c.metrics.startDuration.Record(ctx, took.Seconds())
			podsync.LogFor(c.opts.Log, pod, root).Info("Pod is ready", "took", took.Round(time.Millisecond).String())
		}
	}
}

// abandonStart is for a pod that has ended, or is being deleted.
func (c *Controller) abandonStart(pod *v1.Pod) {
	switch pod.Status.Phase {
	case v1.PodSucceeded:
		c.endStart(pod.UID, outcomeSucceeded, "")
	case v1.PodFailed:
		c.endStart(pod.UID, outcomeFailed, cmp.Or(pod.Status.Reason, "a container failed"))
	default:
		c.endStart(pod.UID, outcomeDeleted, "")
	}
}

func (c *Controller) endStart(uid types.UID, how outcome, failure string) (took time.Duration, ended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.pods[uid]
	if t == nil || !t.start.begun || t.start.over {
		return 0, false
	}
	t.start.over = true
	t.start.endTrace(how, failure)
	return time.Since(t.start.seenAt), true
}

func (c *Controller) endTraces() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.pods {
		t.start.endTrace(outcomeAgentExit, "")
	}
}
