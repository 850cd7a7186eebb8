package cluster

import (
	"context"
	"slices"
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

// trackedPod is what the provider knows of one home pod.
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

// syncResult is what the agent is told of a podSync.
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

// observePodLocked records a remote pod that the watch or a request has shown.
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
	p.advance(podEvent{kind: eventObserved, pod: remote})
	if change == remoteapi.Deleted {
		p.advance(podEvent{kind: eventAbsent})
	}
	if p.remote == remote {
		c.podsByRemoteUID[remote.UID] = p
	}
	if before == nil {
		for _, ref := range referencesOf(remote) {
			p.mirrors.Insert(mirrorKey{ref.kind, remote.Namespace, *ref.name})
		}
	} else if before.Annotations[remoteapi.AppliedKey] != remote.Annotations[remoteapi.AppliedKey] {
		c.queue.Add(queueKey{pod: uid}) // the last sync may have compared with an outdated one
	}
	if hostsDue(remote) || before != nil && !slices.Equal(hostsAddresses(before), hostsAddresses(remote)) {
		c.resyncLocked(p)
	}
	c.host.Observer.PodChanged(uid)
}

// isPredecessor reports whether a had the name before b. A watch that lags shows such a pod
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
