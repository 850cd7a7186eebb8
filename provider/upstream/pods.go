package upstream

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// listTimeout is how long start-up waits for GetPods before it goes on without.
	listTimeout = 10 * time.Second
	// removeTimeout is how long Remove waits for the deletion, which goes on in the background.
	removeTimeout = 500 * time.Millisecond
)

// stage is how far a pod has come with the provider. It only grows.
type stage uint8

const (
	// stageQueued says that the pod has not been submitted, so any pod of its name at the
	// provider is an earlier one.
	stageQueued stage = iota
	// stageClaimed says that CreatePod may have been called, so any pod of its name is this one.
	stageClaimed
	// stageCreated says that CreatePod succeeded, or that GetPod found the pod.
	stageCreated
	// stageDeleting says that DeletePod succeeded.
	stageDeleting
	// stageDeleted says that the provider has nothing of the pod.
	stageDeleted
)

// trackedPod is one pod UID. adapter.mu guards podState.
type trackedPod struct {
	uid  types.UID
	name types.NamespacedName
	// deleted is closed at stageDeleted.
	deleted chan struct{}
	// streamsCtx ends the pod's logs, execs and forwards before its name is used again.
	streamsCtx context.Context
	endStreams context.CancelFunc
	streams    sync.WaitGroup

	state podState
}

// podState is what the agent's calls and the pod's worker share. What its pointers lead
// to is replaced, never modified, so a copy is a snapshot.
type podState struct {
	// pod is the agent's latest. It is nil for a pod that left the API server unseen.
	pod *v1.Pod
	// inputs is nil until the first Sync.
	inputs        provider.Inputs
	inputsVersion uint64
	// stopBy is set by Stop or Remove.
	stopBy  time.Time
	removed bool

	stage stage
	// nameTaken says that the provider was last seen to hold an earlier pod of this name.
	nameTaken bool
	// status is the provider's last. Before the first, it is the API server's.
	status *v1.PodStatus
	// notifications counts the notifications applied, so that a read which began before one
	// does not undo it.
	notifications int
	// unconfirmed is a notification without a UID, which may be about an earlier pod.
	unconfirmed *v1.PodStatus
	// mustPoll says that a provider which notifies may not do so again: it has begun to
	// delete the pod of its own accord, or its last status was passed over.
	mustPoll bool
	// staleUntil is the time until which the provider's caches may give an earlier pod's status.
	staleUntil time.Time
	// waiting says why the pod has not been created.
	waiting *v1.ContainerStateWaiting
	// rejection is set while CreatePod has called the pod's spec invalid.
	rejection *provider.Rejection
	// interruptDelete cancels the DeletePod in flight, if there is one.
	interruptDelete context.CancelFunc
}

func (s podState) finished() bool { return provider.IsTerminal(s.status.Phase) }

// nameQueue holds the pods of one name, oldest first. The provider hears of the first only.
type nameQueue struct {
	pods []*trackedPod
	// desired wakes the worker when the agent wants something new, and notified when the
	// provider has sent a status.
	desired, notified chan struct{}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// List implements provider.Provider. As upstream, it calls GetPods at start-up only:
// some providers start their loops there.
func (a *adapter) List(ctx context.Context) ([]types.UID, error) {
	if err := a.inherit(ctx); err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	var uids []types.UID
	for uid := range a.pods {
		uids = append(uids, uid)
	}
	for uid := range a.inherited {
		uids = append(uids, uid)
	}
	return uids, nil
}

// inherit waits a while for readInherited. If GetPods is slower, a later call gets its answer.
func (a *adapter) inherit(ctx context.Context) error {
	_, err := a.inheriting.do(ctx, listTimeout, func() (struct{}, error) { return struct{}{}, a.readInherited() })
	if err != nil {
		return fmt.Errorf("%w: GetPods failed: %w", provider.ErrUnreachable, err)
	}
	return nil
}

// readInherited finds out, once, which pods the provider had before the agent started.
func (a *adapter) readInherited() error {
	a.mu.Lock()
	done := a.inherited != nil
	a.mu.Unlock()
	if done {
		return nil
	}
	defer a.listed.Store(true)
	held, err := a.backend.getPods(a.ctx)
	if err != nil {
		return err
	}
	// The answer shows how the provider reports a missing pod, before any pod depends on that.
	_, _ = a.backend.getPod(a.ctx, types.NamespacedName{Namespace: v1.NamespaceDefault, Name: "vkubelet-no-such-pod"})
	bound := map[types.NamespacedName]*v1.Pod{}
	for _, pod := range a.host.Pods() {
		bound[nameOf(pod)] = pod
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	a.inherited = map[types.UID]*v1.Pod{}
	a.inheritedNames = sets.New[types.NamespacedName]()
	for _, pod := range held {
		a.inheritedNames.Insert(nameOf(pod))
		uid := pod.UID
		if owner := bound[nameOf(pod)]; owner != nil && (wasHandedOver(owner) || isSamePod(pod, owner)) {
			uid = owner.UID
		} else if uid == "" || owner != nil && uid == owner.UID {
			uid = types.UID("unknown_" + pod.Namespace + "_" + pod.Name)
		}
		if a.pods[uid] == nil {
			a.inherited[uid] = pod
		}
	}
	return nil
}

// wasHandedOver reports whether the provider's pod of this name, if it has one, is this
// pod. One that ran under virtual-kubelet's own agent has no submission.
func wasHandedOver(pod *v1.Pod) bool {
	return provider.SubmissionOf(pod).Stage != "" || hasRun(&pod.Status)
}

// isSamePod reports whether the provider's pod is the API server's. The UID is not enough, as
// some providers copy it from the pod lister, whichever pod they have under the name.
func isSamePod(held, pod *v1.Pod) bool {
	return held.UID == pod.UID && !predates(&held.Status, pod)
}

// Sync implements provider.Provider.
func (a *adapter) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	version := in.FilesVersion()
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.pods[pod.UID]
	if p == nil {
		p = a.track(pod.UID, nameOf(pod), pod)
	}
	s := &p.state
	specChanged := s.pod == nil || !sameForProvider(s.pod, pod)
	if specChanged {
		s.rejection = nil
	}
	if specChanged || s.inputs != in || s.inputsVersion != version {
		a.wake(p)
	}
	s.pod = pod
	s.inputs = in
	s.inputsVersion = version
	if s.rejection != nil {
		return provider.Status{}, s.rejection
	}
	return s.report(), nil
}

// Stop implements provider.Provider.
func (a *adapter) Stop(ctx context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	if pod.Name == "" {
		if err := a.inherit(ctx); err != nil {
			return provider.Status{}, err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.trackIfHeld(pod)
	if p == nil {
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	if pod.Name != "" {
		p.state.pod = pod
	}
	a.stop(p, by)
	return p.state.report(), nil
}

// trackIfHeld returns nil for a pod of which the provider cannot have anything.
func (a *adapter) trackIfHeld(pod *v1.Pod) *trackedPod {
	held := a.inherited[pod.UID]
	switch {
	case a.pods[pod.UID] != nil:
		return a.pods[pod.UID]
	case pod.Name != "" && (held != nil || wasHandedOver(pod)):
		return a.track(pod.UID, nameOf(pod), pod)
	case held != nil && a.queues[nameOf(held)] == nil:
		return a.track(pod.UID, nameOf(held), nil)
	}
	// If a later pod has the name, its worker deletes this one before it creates its own.
	delete(a.inherited, pod.UID)
	return nil
}

func (a *adapter) stop(p *trackedPod, by time.Time) {
	s := &p.state
	if !s.stopBy.IsZero() && !by.Before(s.stopBy) {
		return
	}
	s.stopBy = by
	if s.interruptDelete != nil {
		s.interruptDelete()
	}
	if s.stage == stageQueued {
		p.markDeleted()
		if q := a.queues[p.name]; q.pods[0] != p {
			q.pods = slices.DeleteFunc(q.pods, func(other *trackedPod) bool { return other == p })
			p.endStreams()
		}
	}
	a.wake(p)
}

// Remove implements provider.Provider. It is what deletes a pod that ended by itself.
func (a *adapter) Remove(ctx context.Context, uid types.UID) error {
	a.mu.Lock()
	p := a.pods[uid]
	if p != nil {
		delete(a.pods, uid)
		p.state.removed = true
		if p.state.stopBy.IsZero() {
			a.stop(p, time.Now())
		}
		a.wake(p)
	}
	a.mu.Unlock()
	if p != nil {
		select {
		case <-p.deleted:
		case <-time.After(removeTimeout):
		case <-ctx.Done():
		}
	}
	return nil
}

// track adds a pod to the queue of its name. The caller holds the lock.
func (a *adapter) track(uid types.UID, name types.NamespacedName, pod *v1.Pod) *trackedPod {
	p := &trackedPod{uid: uid, name: name, deleted: make(chan struct{})}
	p.streamsCtx, p.endStreams = context.WithCancel(a.ctx)
	p.state = podState{pod: pod, status: &v1.PodStatus{Phase: v1.PodPending}}
	if pod != nil {
		p.state.status = statusFromAPIServer(pod)
	}
	q := a.queues[name]
	// If another pod has the name already, its worker has found the name free, or frees it.
	if q == nil && (a.inherited[uid] != nil || wasHandedOver(pod)) {
		p.state.stage = stageClaimed
	}
	a.pods[uid] = p
	delete(a.inherited, uid)

	if q == nil {
		q = &nameQueue{desired: make(chan struct{}, 1), notified: make(chan struct{}, 1)}
		a.queues[name] = q
		if a.ctx.Err() == nil {
			a.workers.Go(func() { a.serve(name, q) })
		}
	}
	q.pods = append(q.pods, p)
	if early := a.early[name]; early != nil {
		a.applyNotification(q, early)
	}
	delete(a.early, name)
	return p
}

// wake has the worker of the pod's name look again. The caller holds the lock.
func (a *adapter) wake(p *trackedPod) {
	if q := a.queues[p.name]; q != nil {
		signal(q.desired)
	}
}

// markDeleted ends a pod that has no final status yet. The caller holds the lock.
func (p *trackedPod) markDeleted() {
	s := &p.state
	if s.stage == stageDeleted {
		return
	}
	s.stage = stageDeleted
	s.waiting = nil
	if !s.finished() {
		s.status = failed(s.status, "", "", provider.UnknownExit())
	}
	close(p.deleted)
}

// notified is the callback of NotifyPods.
func (a *adapter) notified(pod *v1.Pod) {
	if pod == nil {
		return
	}
	pod = pod.DeepCopy()
	a.mu.Lock()
	defer a.mu.Unlock()
	if q := a.queues[nameOf(pod)]; q != nil {
		a.applyNotification(q, pod)
	} else if _, expected := a.early[nameOf(pod)]; expected {
		a.early[nameOf(pod)] = pod
	}
}

func (a *adapter) applyNotification(q *nameQueue, pod *v1.Pod) {
	p := q.pods[0]
	s := &p.state
	switch {
	case s.stage == stageQueued || s.stage == stageDeleted:
		return
	case pod.UID == "":
		s.unconfirmed = &pod.Status
	case pod.UID == p.uid:
		s.notifications++
		s.mustPoll = pod.DeletionTimestamp != nil
		a.setStatus(p, &pod.Status)
	default:
		return
	}
	signal(q.notified)
}

// setStatus stores a status from the provider, unless the pod has ended or the status is
// an earlier pod's. The caller holds the lock.
func (a *adapter) setStatus(p *trackedPod, status *v1.PodStatus) {
	s := &p.state
	if s.finished() {
		return
	}
	if time.Now().Before(s.staleUntil) && predates(status, s.pod) {
		s.mustPoll = true
		return
	}
	status = normalize(status, s.status, !s.stopBy.IsZero())
	if !equality.Semantic.DeepEqual(status, s.status) {
		s.status = status
		a.host.Observer.PodChanged(p.uid)
	}
}

// isContested reports whether a pod waits for the provider to delete an earlier one of this
// name. The caller holds the lock.
func (a *adapter) isContested(name types.NamespacedName) bool {
	q := a.queues[name]
	return q != nil && (len(q.pods) > 1 || q.pods[0].state.nameTaken)
}
