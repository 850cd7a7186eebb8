// Package podsync makes all the API calls about pods: it watches them, keeps
// their status as the agent wants it, and deletes them. It also keeps the static pods' mirror pods.
//
// No method but Watch, Run, Bound and DaemonSetOf waits for the API server.
package podsync

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	appsv1client "k8s.io/client-go/kubernetes/typed/apps/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/kube"
)

// Handler is notified about all pods but mirror pods. Its functions must not block.
type Handler struct {
	// Updated gives the server's copy of a pod, and the previous copy of the same
	// UID; that is nil for a new pod.
	Updated func(old, pod *v1.Pod)
	// Gone gives the last copy of a pod that has left the server. It comes before
	// anything about a successor of the same name.
	Gone func(pod *v1.Pod)
	// Flushed is called after the next write of a pod for which Syncer.Flushed returned false.
	Flushed func(uid types.UID)
	// Written gives the server's copy of a pod once it has a status from SetStatus.
	Written func(ctx context.Context, pod *v1.Pod)
	// StartSpan returns the span of a pod's start while that is traced, and else the zero value.
	StartSpan func(uid types.UID) trace.SpanContext
}

// Client has the API groups that a Syncer uses.
type Client interface {
	kube.CoreClient
	AppsV1() appsv1client.AppsV1Interface
}

// Options configures a Syncer.
type Options struct {
	Client Client
	Nodes  sets.Set[string]
	// Namespace narrows the watch; empty means all.
	Namespace string
	// Trim, if set, drops from a pod what nothing will read.
	Trim func(*v1.Pod)
	// MirrorOwner returns the Node of a name. If it is nil, mirror pods are left alone.
	MirrorOwner func(name string) *v1.Node
	Handler     Handler
	Log         *slog.Logger
}

// Syncer reads the pods of some nodes from the API server, and writes their status to it.
type Syncer struct {
	opts     Options
	informer *kube.Informer[v1.Pod]
	queue    workqueue.TypedRateLimitingInterface[types.UID]
	// refusals spaces out the retries of statuses that the server would not take.
	refusals workqueue.TypedRateLimiter[types.UID]
	mirrors  *Mirrors

	mu       sync.Mutex
	states   map[types.UID]*writeState
	debounce debouncer
}

// New returns a Syncer that does nothing until Watch and Run are called.
func New(opts Options) *Syncer {
	s := &Syncer{
		opts:     opts,
		states:   map[types.UID]*writeState{},
		queue:    workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[types.UID](firstRetry, lastRetry)),
		refusals: workqueue.NewTypedItemExponentialFailureRateLimiter[types.UID](firstRefusedRetry, lastRefusedRetry),
	}
	pods := kube.ListWatch(opts.Client, opts.Client.CoreV1().Pods(opts.Namespace), s.nodeSelector())
	s.informer = kube.NewInformer(pods, &v1.Pod{}, s.trim, s.changed)
	if opts.MirrorOwner != nil {
		s.mirrors = newMirrors(s)
	}
	return s
}

// Mirrors is nil unless Options.MirrorOwner is set. Add every static pod before Run, which deletes the other mirror pods.
func (s *Syncer) Mirrors() *Mirrors { return s.mirrors }

func (s *Syncer) nodeSelector() string {
	if len(s.opts.Nodes) == 1 {
		return fields.OneTermEqualSelector("spec.nodeName", s.opts.Nodes.UnsortedList()[0]).String()
	}
	// A selector cannot name several nodes, so trim drops the pods of others.
	return fields.OneTermNotEqualSelector("spec.nodeName", "").String()
}

func (s *Syncer) trim(pod *v1.Pod) *v1.Pod {
	if !s.serves(pod) && !s.servesMirror(pod) {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion}}
	}
	pod.ManagedFields = nil
	if s.opts.Trim != nil {
		s.opts.Trim(pod)
	}
	return pod
}

// Watch follows the node's pods until ctx ends.
func (s *Syncer) Watch(ctx context.Context) error {
	s.informer.RunWithContext(ctx)
	return nil
}

// HasSynced reports whether the Handler has been given every pod of the first list.
func (s *Syncer) HasSynced() bool { return s.informer.HasSynced() }

func (s *Syncer) changed(old, pod *v1.Pod) {
	// After a gap in the watch, a deletion and a creation arrive as one update.
	if old != nil && (pod == nil || old.UID != pod.UID) {
		s.gone(old)
		old = nil
	}
	if pod == nil || !s.serves(pod) && !s.servesMirror(pod) {
		return
	}
	s.mu.Lock()
	state := s.states[pod.UID]
	if state == nil {
		state = &writeState{}
		s.states[pod.UID] = state
	}
	if state.observeWatch(pod) {
		s.queue.Add(pod.UID)
	}
	s.mu.Unlock()
	if isMirror(pod) {
		s.mirrors.updated(pod)
	} else {
		s.opts.Handler.Updated(old, pod)
	}
}

func (s *Syncer) gone(pod *v1.Pod) {
	s.mu.Lock()
	delete(s.states, pod.UID)
	s.mu.Unlock()
	switch {
	case s.serves(pod):
		s.opts.Handler.Gone(pod)
	case s.servesMirror(pod):
		s.mirrors.gone(pod)
	}
}

func (s *Syncer) serves(pod *v1.Pod) bool {
	return !isMirror(pod) && s.opts.Nodes.Has(pod.Spec.NodeName) && s.watches(pod.Namespace)
}

func (s *Syncer) servesMirror(pod *v1.Pod) bool {
	return s.mirrors != nil && isMirror(pod) && s.opts.Nodes.Has(pod.Spec.NodeName)
}

func (s *Syncer) watches(namespace string) bool {
	return s.opts.Namespace == "" || s.opts.Namespace == namespace
}

// Pods returns the watched pods, each with the status last set, written or not.
// They share memory with the cache and must not be modified.
func (s *Syncer) Pods() []*v1.Pod {
	var pods []*v1.Pod
	for _, pod := range s.informer.List() {
		if s.serves(pod) {
			pods = append(pods, s.withDesiredStatus(pod))
		}
	}
	return pods
}

// Pod returns one of Pods.
func (s *Syncer) Pod(namespace, name string) (*v1.Pod, bool) {
	pod, found := s.informer.Get(namespace, name)
	if !found || !s.serves(pod) {
		return nil, false
	}
	return s.withDesiredStatus(pod), true
}

func (s *Syncer) withDesiredStatus(pod *v1.Pod) *v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state := s.states[pod.UID]; state != nil && state.desired != nil {
		return WithStatus(pod, state.desired)
	}
	return pod
}

// Bound asks the API server, not the cache, which pods are bound to the node, in
// every namespace.
func (s *Syncer) Bound(ctx context.Context) (sets.Set[types.UID], error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	list, err := s.opts.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: s.nodeSelector()})
	if err != nil {
		return nil, fmt.Errorf("list the node's pods in all namespaces: %w", err)
	}
	bound := sets.New[types.UID]()
	for i := range list.Items {
		bound.Insert(list.Items[i].UID)
	}
	return bound, nil
}

// Phases counts Pods by phase.
func (s *Syncer) Phases() map[v1.PodPhase]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	counts := map[v1.PodPhase]int{}
	for _, state := range s.states {
		if !isMirror(state.server) {
			counts[cmp.Or(state.desired, &state.server.Status).Phase]++
		}
	}
	return counts
}

// Queued is the number of pods whose write is due and waits for a writer.
func (s *Syncer) Queued() int { return s.queue.Len() }

// DaemonSetOf asks the API server for the DaemonSet that controls the pod. It returns nil
// if there is none. A node's own credentials get a Forbidden error.
func (s *Syncer) DaemonSetOf(ctx context.Context, pod *v1.Pod) (*appsv1.DaemonSet, error) {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil || owner.Kind != "DaemonSet" || owner.APIVersion != appsv1.SchemeGroupVersion.String() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	set, err := s.opts.Client.AppsV1().DaemonSets(pod.Namespace).Get(ctx, owner.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && set.UID != owner.UID:
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("get the pod's DaemonSet: %w", err)
	}
	return set, nil
}

// LogFor returns a logger whose lines name the pod, and the trace of its start if it has one.
func LogFor(log *slog.Logger, pod *v1.Pod, start trace.SpanContext) *slog.Logger {
	if pod.Name == "" {
		return log.With("uid", pod.UID)
	}
	log = log.With("pod", pod.Namespace+"/"+pod.Name, "uid", pod.UID)
	if start.IsSampled() {
		log = log.With("trace_id", start.TraceID().String(), "span_id", start.SpanID().String()) //nolint:sloglint // OpenTelemetry names these keys.
	}
	return log
}

// StepSpan begins a child of a pod's start. Outside a traced start it does nothing.
func StepSpan(ctx context.Context, start trace.SpanContext, name string) trace.Span {
	if !start.IsSampled() {
		return noop.Span{}
	}
	_, span := otel.Tracer("vkubelet").Start(trace.ContextWithSpanContext(ctx, start), name)
	return span
}

func (s *Syncer) logFor(pod *v1.Pod) *slog.Logger {
	return LogFor(s.opts.Log, pod, s.opts.Handler.StartSpan(pod.UID))
}
