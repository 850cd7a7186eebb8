package cluster

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// uidKey labels the remote objects that belong to one home pod.
const uidKey = remoteapi.KeyPrefix + "home-uid"

// trackedPod is the provider's state for one home pod.
type trackedPod struct {
	// cluster.mu guards these fields.
	podLifecycle
	inputs       provider.Inputs
	filesVersion uint64
	// mirrors must be kept for this pod, and mirrorsStale asks for them to be compared with home again.
	mirrors      sets.Set[mirrorKey]
	mirrorsStale bool
	lastSync     syncResult
	// notRoutedRecorded is set once the pod has the event about its unpublished address.
	notRoutedRecorded bool

	// writeLock is held while the pod's remote objects are written, and guards the fields below.
	writeLock *semaphore.Weighted
	// volumesVersion identifies the content of the mounted mirrors, and is empty if there are none.
	volumesVersion     string
	volumesRefreshedAt time.Time
	// stopSent is the stopBy that the remote cluster has been given.
	stopSent time.Time
}

// syncResult is the outcome of a podSync, as reported to the agent.
type syncResult struct {
	waiting     provider.Problem
	rejection   *provider.Rejection
	resizeError string
}

func remotePodName(name string, uid types.UID) string {
	return remoteapi.HashedName(name, "pod", string(uid))
}

// homeUID returns the home pod of a remote one. A copy of a remote pod has the labels too, but not the name.
func homeUID(owner remoteapi.Owner, remote *v1.Pod) (uid types.UID, ours bool) {
	uid = types.UID(remote.Labels[uidKey])
	return uid, owner.Owns(remote) && remote.Namespace == owner.Namespace(remote.Annotations[remoteapi.NamespaceKey]) &&
		remote.Name == remotePodName(remote.Annotations[remoteapi.NameKey], uid)
}

// remoteName returns where the remote pod is or would be. It is empty if only the home UID is known.
func (l *podLifecycle) remoteName(owner remoteapi.Owner) types.NamespacedName {
	switch {
	case l.remote != nil:
		return types.NamespacedName{Namespace: l.remote.Namespace, Name: l.remote.Name}
	case l.home.Name != "":
		return types.NamespacedName{Namespace: owner.Namespace(l.home.Namespace), Name: remotePodName(l.home.Name, l.home.UID)}
	}
	return types.NamespacedName{}
}

// trackLocked returns the pod, which it adds if it is new.
func (c *cluster) trackLocked(uid types.UID) *trackedPod {
	if c.pods[uid] == nil {
		c.pods[uid] = &trackedPod{
			podLifecycle: podLifecycle{home: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}},
			mirrors:      sets.New[mirrorKey](),
			writeLock:    semaphore.NewWeighted(1),
		}
	}
	return c.pods[uid]
}

// resyncLocked queues a sync of the pod that includes its mirrors.
func (c *cluster) resyncLocked(p *trackedPod) {
	p.mirrorsStale = true
	c.queue.Add(queueKey{pod: p.home.UID})
}

// activeRemotePods returns the remote pods that have not ended.
func (c *cluster) activeRemotePods() (active []*v1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.pods {
		if p.remote != nil && !p.ended() {
			active = append(active, p.remote)
		}
	}
	return active
}

// observePodLocked records a remote pod that the watch or a request has returned.
func (c *cluster) observePodLocked(remote *v1.Pod, change remoteapi.Change) {
	if _, removed := c.deletedUIDs.Get(remote.UID); removed {
		return
	}
	uid, ours := homeUID(c.owner, remote)
	if known := c.podsByRemoteUID[remote.UID]; known != nil {
		uid = known.home.UID
	} else if !ours || change == remoteapi.Deleted && c.pods[uid] == nil {
		return
	}
	p := c.trackLocked(uid)
	before := p.remote
	if before != nil && change != remoteapi.Listed && isPredecessor(remote, before) {
		return
	}
	c.advanceLocked(p, podEvent{kind: eventObserved, pod: remote})
	if change == remoteapi.Deleted {
		c.advanceLocked(p, podEvent{kind: eventAbsent})
	}
	if p.remote == remote {
		c.podsByRemoteUID[remote.UID] = p
	}
	if before == nil {
		for _, ref := range referencesOf(remote) {
			p.mirrors.Insert(mirrorKey{ref.kind, remote.Namespace, *ref.name})
		}
	} else if before.Annotations[remoteapi.AppliedKey] != remote.Annotations[remoteapi.AppliedKey] {
		c.queue.Add(queueKey{pod: uid}) // the last sync may have compared with an outdated annotation
	}
	if hostsNeedSync(remote) || before != nil && !slices.Equal(hostsAddresses(before), hostsAddresses(remote)) {
		c.resyncLocked(p)
	}
	c.host.Observer.PodChanged(uid)
}

// isPredecessor reports whether a is an earlier pod with b's name. A lagging watch delivers one
// if someone deleted it while it was gated and unknown to us, and we then created another.
func isPredecessor(a, b *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return a.UID != b.UID && err == nil && order < 0
}

// getPod returns nil unless the server has a pod of ours under the name.
func (c *cluster) getPod(ctx context.Context, name types.NamespacedName) (*v1.Pod, error) {
	remote, err := c.client.Core.Pods(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
	if err != nil {
		return nil, remoteapi.IgnoreAbsent(err)
	}
	if _, ours := homeUID(c.owner, remote); !ours {
		return nil, nil
	}
	return remote, nil
}

func (c *cluster) deletePod(ctx context.Context, remote *v1.Pod, grace *int64) error {
	return remoteapi.IgnoreAbsent(c.client.Core.Pods(remote.Namespace).Delete(ctx, remote.Name, metav1.DeleteOptions{
		GracePeriodSeconds: grace, Preconditions: &metav1.Preconditions{UID: &remote.UID},
	}))
}

// eventFields leaves out the events that the home scheduler and the agent record themselves.
const eventFields = "reason!=Scheduled,reason!=DeadlineExceeded,reason!=ResizeCompleted"

// cachedEvent is an event in the watch's cache, where it stays until the server expires it after an hour.
type cachedEvent struct {
	metav1.ObjectMeta
	// content is dropped once it has been handled, to save memory. cluster.mu guards it.
	content *v1.Event
}

func trimEvent(event *v1.Event) *cachedEvent {
	return &cachedEvent{ObjectMeta: remoteapi.Identity(event), content: event}
}

// observeEventLocked records a remote event on the home object, unless an earlier watch has done so.
func (c *cluster) observeEventLocked(cached *cachedEvent, change remoteapi.Change) {
	event := cached.content
	cached.content = nil
	if event == nil || change == remoteapi.Deleted {
		return
	}
	switch p := c.podsByRemoteUID[event.InvolvedObject.UID]; {
	case change == remoteapi.Listed && !lastOccurred(event).After(c.eventsSeenUntil), isBarrierMessage(event.Message):
	case event.InvolvedObject.Kind == "Service" && c.conn != nil:
		c.OnEvent(event)
	case p != nil && p.home.Name != "":
		c.host.Observer.Event(homeEvent(event, p.home))
	}
}

func lastOccurred(event *v1.Event) time.Time {
	switch {
	case event.Series != nil:
		return event.Series.LastObservedTime.Time
	case event.LastTimestamp.IsZero():
		return event.EventTime.Time
	}
	return event.LastTimestamp.Time
}

// homeEvent replaces the remote names in an event with the home ones.
func homeEvent(event *v1.Event, home *v1.Pod) provider.Event {
	names := []string{remotePodName(home.Name, home.UID), home.Name}
	if remote := event.InvolvedObject.Namespace; remote != "" {
		names = append(names, remote, home.Namespace)
	}
	for _, ref := range referencesOf(home) {
		names = append(names, mirrorName(*ref.name), *ref.name)
	}
	_, container, _ := strings.Cut(strings.TrimSuffix(event.InvolvedObject.FieldPath, "}"), "{")
	return provider.Event{
		Pod: home, Container: container, Warning: event.Type == v1.EventTypeWarning,
		Reason: event.Reason, Message: strings.NewReplacer(names...).Replace(event.Message),
	}
}
