package pods

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// operation is a method of the provider.
type operation string

const (
	opList   operation = "list"
	opSync   operation = "sync"
	opStop   operation = "stop"
	opRemove operation = "remove"
)

type instruments struct {
	meter          metric.Meter
	startDuration  metric.Float64Histogram
	providerErrors metric.Int64Counter
	// These two add up over the controllers of one process, as a gauge would not.
	pods, queueDepth metric.Int64ObservableUpDownCounter
	// These two are the kubelet's, with its buckets.
	untilRunning, workerDuration metric.Float64Histogram
}

// newInstruments returns usable instruments even with an error.
func newInstruments(meter, kubelet metric.Meter) (instruments, error) {
	m := instruments{meter: meter}
	var errs [6]error
	m.startDuration, errs[0] = meter.Float64Histogram("vkubelet.pod.start.duration", metric.WithUnit("s"),
		metric.WithDescription("Time from first seeing a pod until the API server has it Ready."),
		metric.WithExplicitBucketBoundaries(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600))
	m.providerErrors, errs[1] = meter.Int64Counter("vkubelet.provider.errors", metric.WithDescription("Calls to the provider that failed, and are retried."))
	m.pods, errs[2] = meter.Int64ObservableUpDownCounter("vkubelet.pods", metric.WithDescription("Pods bound to the node, by phase."))
	m.queueDepth, errs[3] = meter.Int64ObservableUpDownCounter("vkubelet.queue.depth", metric.WithDescription("Pods that wait for a worker, or for a write of their status."))
	m.untilRunning, errs[4] = kubelet.Float64Histogram("kubelet_pod_start_duration_seconds", metric.WithDescription("Time from first seeing a pod until it is Running."),
		metric.WithExplicitBucketBoundaries(0.5, 1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600))
	m.workerDuration, errs[5] = kubelet.Float64Histogram("kubelet_pod_worker_duration_seconds", metric.WithDescription("Time of a worker's pass over a pod."),
		metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10))
	// A rate misses the first error of a series that did not exist before it.
	for _, op := range []operation{opList, opSync, opStop, opRemove} {
		m.providerErrors.Add(context.Background(), 0, label("operation", op))
	}
	return m, errors.Join(errs[:]...)
}

func label[T ~string](key string, value T) metric.MeasurementOption {
	return metric.WithAttributes(attribute.String(key, string(value)))
}

// providerFailed counts an error, unless the agent's own exit caused it.
func (c *Controller) providerFailed(ctx context.Context, op operation) {
	if ctx.Err() == nil {
		c.metrics.providerErrors.Add(ctx, 1, label("operation", op))
	}
}

// timePass is deferred, with the stage in which a worker found the pod.
func (s podSync) timePass(ctx context.Context, from stage, began time.Time) {
	kind := "sync"
	switch {
	case s.state.stage >= terminating:
		kind = "terminated"
	case from == pendingAdmission:
		kind = "create"
	}
	s.c.metrics.workerDuration.Record(ctx, time.Since(began).Seconds(), label("operation_type", kind))
}

// timeRunning is called when the pod's phase becomes Running.
func (s podSync) timeRunning() {
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	if t := &s.state.startup; t.begun {
		s.c.metrics.untilRunning.Record(context.Background(), time.Since(t.seenAt).Seconds())
	}
}

func (c *Controller) observe(_ context.Context, o metric.Observer) error {
	counts, unwritten := map[v1.PodPhase]int{}, 0
	if c.api != nil {
		counts, unwritten = c.api.Phases(), c.api.Queued()
	}
	for _, pod := range slices.Concat(c.static.Pods(), c.lastKnown.Pods()) {
		counts[pod.Status.Phase]++
	}
	for _, phase := range []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded, v1.PodFailed, v1.PodUnknown} {
		o.ObserveInt64(c.metrics.pods, int64(counts[phase]), label("phase", phase))
	}
	o.ObserveInt64(c.metrics.queueDepth, int64(c.queue.Len()), label("queue", "pods"))
	o.ObserveInt64(c.metrics.queueDepth, int64(unwritten), label("queue", "status"))
	return nil
}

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

// startup times and traces a pod from its first watch event until the API server has it Ready.
// Controller.mu guards it.
type startup struct {
	seenAt time.Time
	// begun is never set for a pod that an earlier agent started.
	begun, over bool
	// root is nil unless the start is being traced.
	root    trace.Span
	timeout *time.Timer
}

// beginStartup is called at admission, because only then can a new pod be told from an adopted one.
func (s podSync) beginStartup(ctx context.Context) {
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	t := &s.state.startup
	if t.begun {
		return
	}
	t.begun = true
	_, root := s.c.tracer.Start(ctx, "pod start", trace.WithNewRoot(), trace.WithTimestamp(t.seenAt))
	if !root.IsRecording() {
		return
	}
	root.SetAttributes(
		attribute.String("k8s.namespace.name", s.pod.Namespace),
		attribute.String("k8s.pod.name", s.pod.Name),
		attribute.String("k8s.pod.uid", string(s.pod.UID)),
	)
	t.root = root
	t.timeout = time.AfterFunc(longestTrace, func() {
		s.c.mu.Lock()
		defer s.c.mu.Unlock()
		t.endTrace(outcomeTimeout, "not Ready after "+longestTrace.String())
	})
}

func (s *startup) endTrace(how outcome, failure string) {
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
	if t := c.pods[uid]; t != nil && t.startup.root != nil {
		return t.startup.root.SpanContext()
	}
	return trace.SpanContext{}
}

// written ends the start once the API server has the pod Ready, skipped or finished.
func (c *Controller) written(ctx context.Context, pod *v1.Pod) {
	switch {
	case provider.IsTerminal(pod.Status.Phase):
		c.abandonStartup(pod)
	case isSkipped(&pod.Status):
		c.endStartup(pod.UID, outcomeSkipped, "")
	case conditionStatus(&pod.Status, v1.PodReady) == v1.ConditionTrue:
		root := c.startSpan(pod.UID)
		if took, ended := c.endStartup(pod.UID, outcomeReady, ""); ended {
			c.metrics.startDuration.Record(ctx, took.Seconds())
			podsync.LogFor(c.opts.Log, pod, root).Info("pod is ready", "took", took.Round(time.Millisecond).String())
		}
	}
}

// abandonStartup is for a pod that has ended, or is being deleted.
func (c *Controller) abandonStartup(pod *v1.Pod) {
	switch pod.Status.Phase {
	case v1.PodSucceeded:
		c.endStartup(pod.UID, outcomeSucceeded, "")
	case v1.PodFailed:
		c.endStartup(pod.UID, outcomeFailed, cmp.Or(pod.Status.Reason, "a container failed"))
	default:
		c.endStartup(pod.UID, outcomeDeleted, "")
	}
}

func (c *Controller) endStartup(uid types.UID, how outcome, failure string) (took time.Duration, ended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.pods[uid]
	if t == nil || !t.startup.begun || t.startup.over {
		return 0, false
	}
	t.startup.over = true
	t.startup.endTrace(how, failure)
	return time.Since(t.startup.seenAt), true
}

func (c *Controller) endTraces() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.pods {
		t.startup.endTrace(outcomeAgentExit, "")
	}
}
