package podsync

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

const firstMirrorRetry, lastMirrorRetry = 100 * time.Millisecond, 30 * time.Second

// errUnseen says that the next step depends on something that a watch has yet to deliver.
var errUnseen = errors.New("waiting for a watch")

// Mirrors keeps one mirror pod on the API server for each static pod, and deletes the
// node's other mirror pods. The Syncer writes their statuses. No method blocks.
type Mirrors struct {
	syncer *Syncer
	queue  workqueue.TypedRateLimitingInterface[cache.ObjectName]
	// elsewhere watches the namespaces that the Syncer leaves out, if there are any. It
	// needs more rights, so it starts only once a static pod there closes needsElsewhere.
	elsewhere      *kube.Informer[v1.Pod]
	needsElsewhere chan struct{}
	startElsewhere func()

	mu      sync.Mutex
	statics map[types.UID]*staticPod
	// onServer holds the watches' copies of the mirror pods.
	onServer map[cache.ObjectName]*v1.Pod

	// attempts belongs to the one worker. It has an entry for each name that is being retried.
	attempts map[cache.ObjectName]attempt
}

type staticPod struct {
	pod *v1.Pod
	// status is nil until the first SetStatus.
	status *v1.PodStatus
	// leaving says that the pod keeps the mirror pod that it has, and gets no new one.
	leaving bool
}

// attempt is what came of the earlier tries to settle one name.
type attempt struct {
	// created says that the server has taken a mirror pod that the watch has yet to deliver.
	created bool
	// logged is the kind of the last error that was logged, so that its repeats are not.
	logged *metav1.StatusReason
}

func newMirrors(s *Syncer) *Mirrors {
	m := &Mirrors{
		syncer:         s,
		queue:          workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](firstMirrorRetry, lastMirrorRetry)),
		needsElsewhere: make(chan struct{}),
		statics:        map[types.UID]*staticPod{},
		onServer:       map[cache.ObjectName]*v1.Pod{},
		attempts:       map[cache.ObjectName]attempt{},
	}
	m.startElsewhere = sync.OnceFunc(func() { close(m.needsElsewhere) })
	if s.opts.Namespace != "" {
		selector := s.nodeSelector() + "," + fields.OneTermNotEqualSelector("metadata.namespace", s.opts.Namespace).String()
		pods := kube.ListWatch(s.opts.Client, s.opts.Client.CoreV1().Pods(metav1.NamespaceAll), selector)
		m.elsewhere = kube.NewInformer(pods, &v1.Pod{}, s.trim, s.changed)
	}
	return m
}

// Add asks for a mirror pod of a static pod, which must not be modified afterwards.
func (m *Mirrors) Add(pod *v1.Pod) {
	if !m.syncer.watches(pod.Namespace) {
		m.startElsewhere()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.statics[pod.UID] = &staticPod{pod: pod}
	m.queue.Add(cache.MetaObjectToName(pod))
}

// SetStatus is Syncer.SetStatus for the static pod's mirror pod, and for any later one.
func (m *Mirrors) SetStatus(uid types.UID, status *v1.PodStatus, intermediate bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if static := m.statics[uid]; static != nil {
		static.status = status
		if mirror := m.onServer[cache.MetaObjectToName(static.pod)]; mirror != nil {
			m.updateOrReplace(mirror, intermediate)
		}
	}
}

// MarkLeaving says that the static pod is being stopped for good.
func (m *Mirrors) MarkLeaving(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if static := m.statics[uid]; static != nil {
		static.leaving = true
	}
}

// Remove has the static pod's mirror pod deleted.
func (m *Mirrors) Remove(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if static := m.statics[uid]; static != nil {
		delete(m.statics, uid)
		m.queue.Add(cache.MetaObjectToName(static.pod))
	}
}

func (m *Mirrors) updated(mirror *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := cache.MetaObjectToName(mirror)
	isNew := m.onServer[name] == nil
	m.onServer[name] = mirror
	if isNew || m.staticPodOf(mirror) == nil {
		m.updateOrReplace(mirror, false)
		m.queue.Add(name)
	}
}

func (m *Mirrors) gone(mirror *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := cache.MetaObjectToName(mirror)
	delete(m.onServer, name)
	// The back-off matters if each new mirror pod is outdated, as when a webhook changes its annotation.
	m.queue.AddRateLimited(name)
}

// updateOrReplace needs m.mu.
func (m *Mirrors) updateOrReplace(mirror *v1.Pod, intermediate bool) {
	switch static := m.staticPodOf(mirror); {
	case static == nil:
		m.queue.Add(cache.MetaObjectToName(mirror))
	case static.status != nil:
		m.syncer.SetStatus(mirror.UID, static.status, intermediate)
	}
}

// staticPodOf returns nil for a mirror pod that has to go. It needs m.mu.
func (m *Mirrors) staticPodOf(mirror *v1.Pod) *staticPod {
	static := m.statics[types.UID(mirror.Annotations[v1.MirrorPodAnnotationKey])]
	if static == nil || mirror.DeletionTimestamp != nil || cache.MetaObjectToName(static.pod) != cache.MetaObjectToName(mirror) {
		return nil
	}
	if static.status != nil && !canBecome(&mirror.Status, static.status) {
		return nil
	}
	return static
}

// canBecome is false for the mirror pod of an earlier run of the same file, and for one that
// someone else has ended: a start time and a final phase are never changed.
func canBecome(server, ours *v1.PodStatus) bool {
	if provider.IsTerminal(server.Phase) && server.Phase != ours.Phase {
		return false
	}
	return server.StartTime == nil || server.StartTime.Equal(ours.StartTime)
}

// run creates and deletes mirror pods until ctx ends.
func (m *Mirrors) run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() {
		for m.next(ctx) {
		}
	})
	select {
	case <-m.needsElsewhere:
		m.elsewhere.RunWithContext(ctx)
	case <-ctx.Done():
	}
	m.queue.ShutDown()
	running.Wait()
}

func (m *Mirrors) next(ctx context.Context) bool {
	name, closed := m.queue.Get()
	if closed {
		return false
	}
	defer m.queue.Done(name)
	last := m.attempts[name]
	err := m.settle(ctx, name, &last)
	if ctx.Err() != nil {
		return false
	}
	if err == nil {
		delete(m.attempts, name)
		m.queue.Forget(name)
		return true
	}
	if reason := apierrors.ReasonForError(err); !errors.Is(err, errUnseen) && (last.logged == nil || *last.logged != reason) {
		m.syncer.opts.Log.Warn("cannot keep a mirror pod up to date; retrying, with no effect on its static pod", "pod", name.String(), "error", err)
		last.logged = &reason
	}
	m.attempts[name] = last
	m.queue.AddRateLimited(name)
	return true
}

// settle returns nil once the watch shows the right mirror pod under the name, or rightly none.
func (m *Mirrors) settle(ctx context.Context, name cache.ObjectName, last *attempt) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	switch outdated, unmirrored := m.plan(name); {
	case outdated != nil:
		last.created = false
		return m.delete(ctx, outdated)
	case unmirrored == nil:
		return nil
	case !m.syncer.watches(name.Namespace) && !m.elsewhere.HasSynced():
		return errUnseen
	default:
		return m.create(ctx, unmirrored, last)
	}
}

// plan returns the mirror pod to delete, or else the static pod that lacks one, or neither.
func (m *Mirrors) plan(name cache.ObjectName) (outdated, unmirrored *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if mirror := m.onServer[name]; mirror != nil {
		if m.staticPodOf(mirror) == nil {
			return mirror, nil
		}
		return nil, nil
	}
	for _, static := range m.statics {
		if !static.leaving && cache.MetaObjectToName(static.pod) == name {
			return nil, static.pod
		}
	}
	return nil, nil
}

func (m *Mirrors) delete(ctx context.Context, mirror *v1.Pod) error {
	err := m.syncer.opts.Client.CoreV1().Pods(mirror.Namespace).Delete(ctx, mirror.Name, *immediateDeletion(mirror.UID))
	// A conflict means that another pod has the name now.
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return fmt.Errorf("delete pod: %w", err)
	}
	return errUnseen
}

func (m *Mirrors) create(ctx context.Context, static *v1.Pod, last *attempt) error {
	node := m.syncer.opts.MirrorOwner(static.Spec.NodeName)
	if node.UID == "" || node.DeletionTimestamp != nil {
		return errUnseen
	}
	options := metav1.CreateOptions{FieldValidation: metav1.FieldValidationIgnore}
	switch _, err := m.syncer.opts.Client.CoreV1().Pods(static.Namespace).Create(ctx, mirrorOf(static, node), options); {
	case err == nil:
		m.syncer.logFor(static).Info("created a mirror pod")
		*last = attempt{created: true}
	case !apierrors.IsAlreadyExists(err) || !last.created:
		return fmt.Errorf("create pod: %w", err)
	}
	return errUnseen
}

// mirrorOf has the Node as its one owner, or the NodeRestriction admission plugin would refuse it.
func mirrorOf(static *v1.Pod, node *v1.Node) *v1.Pod {
	mirror := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: static.Namespace, Name: static.Name, Labels: static.Labels, Annotations: maps.Clone(static.Annotations),
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}},
		},
		Spec: static.Spec,
	}
	metav1.SetMetaDataAnnotation(&mirror.ObjectMeta, v1.MirrorPodAnnotationKey, string(static.UID))
	return mirror
}

func isMirror(pod *v1.Pod) bool {
	_, marked := pod.Annotations[v1.MirrorPodAnnotationKey]
	return marked
}

// keepTransitionTimes gives each condition that has not changed the time that the mirror pod has
// for it. A static pod's conditions live in memory, so each agent dates them anew.
func keepTransitionTimes(server, merged *v1.PodStatus) {
	for i, condition := range merged.Conditions {
		before := Condition(server, condition.Type)
		if before != nil && before.Status == condition.Status && !before.LastTransitionTime.IsZero() && !before.LastTransitionTime.Equal(&condition.LastTransitionTime) {
			merged.Conditions[i].LastTransitionTime = before.LastTransitionTime
		}
	}
}
