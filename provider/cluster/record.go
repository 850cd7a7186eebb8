package cluster

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
)

// record is what is remembered of one home pod. cluster.mu guards all but turn.
type record struct {
	// turn is held by whoever is writing the pod's remote objects.
	turn chan struct{}

	// home has only a UID until the agent calls, and inputs is nil until it calls Sync.
	home         *v1.Pod
	inputs       provider.Inputs
	filesVersion uint64
	// stale says that the pod's mirrors must be looked at again.
	stale bool
	// volumesVersion stands for the mounted mirrors as they were at the last look, and is empty if there
	// are none. refreshedAt is when the remote kubelet was last told of a change.
	volumesVersion string
	refreshedAt    time.Time
	// uses are the remote objects that must stay, until the pod is leaving.
	uses    sets.Set[objectKey]
	leaving bool

	sighting
	stopping bool
	// stopSent is the stopBy that the remote cluster has been told.
	stopBy, stopSent time.Time
	// endedByStop is set when the pod's end is first reported.
	endedByStop *bool
	// unroutedReported is set once the pod has the event about its unpublished address.
	unroutedReported bool

	// These are the outcome of the last job.
	held        *provider.Problem
	rejection   *provider.Rejection
	resizeError string
}

// recordOf needs the lock.
func (c *cluster) recordOf(uid types.UID) *record {
	if c.pods[uid] == nil {
		c.pods[uid] = &record{turn: make(chan struct{}, 1), home: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}, uses: sets.New[objectKey]()}
	}
	return c.pods[uid]
}

func (r *record) useHome(o owner, home *v1.Pod) {
	namespace := o.namespace(home.Namespace)
	for _, ref := range referencesOf(&home.Spec) {
		r.uses.Insert(objectKey{ref.kind, namespace, mirrorName(*ref.name)})
	}
}

func (r *record) neverPlaced() bool { return r.remote == nil && !wasSubmitted(r.home) }

// place returns where the remote pod is or would be; nothing, if only the home UID is known.
func (r *record) place(o owner) (namespace, name string) {
	switch {
	case r.remote != nil:
		return r.remote.Namespace, r.remote.Name
	case r.home.Name != "":
		return o.namespace(r.home.Namespace), podName(r.home.Name, r.home.UID)
	}
	return "", ""
}

func (r *record) takeTurn(ctx context.Context) (done func(), err error) {
	select {
	case r.turn <- struct{}{}:
		return func() { <-r.turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// sawPod takes in a state of a remote pod, and needs the lock.
func (c *cluster) sawPod(remote *v1.Pod, deleted bool) {
	uid, ours := c.owner.homeUID(remote)
	if _, removed := c.deleted.Get(remote.UID); removed {
		return
	}
	if known := c.byRemote[remote.UID]; known != nil {
		uid = known.home.UID
	} else if !ours || deleted && c.pods[uid] == nil {
		return
	}
	r := c.recordOf(uid)
	before := r.remote
	r.see(remote)
	r.gone = r.gone || deleted
	if r.remote == remote {
		c.byRemote[remote.UID] = r
	}
	if before == nil {
		for _, ref := range referencesOf(&remote.Spec) {
			r.uses.Insert(objectKey{ref.kind, remote.Namespace, *ref.name})
		}
	} else if before.Annotations[appliedKey] != remote.Annotations[appliedKey] {
		c.queue.Add(task{pod: uid}) // the last job may have compared with an outdated one
	}
	if hostsDue(remote) || before != nil && !slices.Equal(hostsAddresses(before), hostsAddresses(remote)) {
		r.stale = true
		c.queue.Add(task{pod: uid})
	}
	c.host.Observer.PodChanged(uid)
}
