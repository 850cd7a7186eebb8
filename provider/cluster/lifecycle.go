package cluster

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// podState is how far a pod has come. A pod may skip states, but never returns to an earlier one.
// An outage is not an event, so a pod keeps its state while the remote cluster is unreachable.
type podState uint8

const (
	podDiscovered  podState = iota // remote objects belong to the pod, but the agent has called neither Sync nor Stop
	podUnsubmitted                 // it has no remote pod, and never had one that could run
	podUnobserved                  // the home pod's status records a remote pod, which has not been observed yet
	podGated                       // the remote pod exists, and handOverGate keeps it from running
	podReleased                    // the remote pod may run
	podTerminating                 // the agent has called Stop
	podTerminated                  // the remote pod is in a terminal phase
	podGone                        // the remote pod no longer exists, or was stopped before it did
	podFinished                    // the agent has the final status, which nothing changes any more
	podRemoving                    // the agent has called Remove, so the pod no longer counts as a user of its mirrors
)

type podEventKind uint8

const (
	eventSync     podEventKind = iota // the agent called Sync with the pod
	eventStop                         // the agent called Stop with the pod
	eventObserved                     // a watch or a request returned the remote pod
	eventAbsent                       // the remote pod was deleted, or was not found
	eventReported                     // the agent is being given a status
	eventRemove                       // the agent called Remove
)

// podEvent is a call from the agent, or an observation of the remote cluster.
type podEvent struct {
	kind podEventKind
	pod  *v1.Pod
	// stopBy and connected belong to eventStop.
	stopBy    time.Time
	connected bool
}

// podLifecycle is a pod's state, and the facts that decisions about it rest on. Only advance changes it.
type podLifecycle struct {
	state podState
	// home has only a UID until the agent calls, or if the pod was deleted at home while no agent ran.
	home *v1.Pod
	// remote is the remote pod as last seen, and nil if it never was.
	remote *v1.Pod
	// deletedEarly says that the remote pod's deletion began before it had ended.
	deletedEarly bool
	// stopBy is the earliest deadline given to Stop, and nil unless Stop came before podFinished.
	stopBy *time.Time
}

// advance records an event, and moves the pod to the state that follows.
func (l *podLifecycle) advance(event podEvent) {
	next, pod := l.state, event.pod
	switch event.kind {
	case eventSync:
		l.home = pod
		next = l.submissionState()
	case eventStop:
		l.home = pod
		if l.state < podFinished && (l.stopBy == nil || event.stopBy.Before(*l.stopBy)) {
			l.stopBy = &event.stopBy
		}
		next = podTerminating
		// A remote pod that is being created is gated, so there is nothing to wait for. But a UID
		// alone does not tell whether the pod was submitted: that takes a working watch.
		if l.neverSubmitted() && (pod.Name != "" || event.connected) {
			next = podGone
		}
	case eventObserved:
		terminal := provider.IsTerminal(pod.Status.Phase)
		switch {
		case l.state >= podGone, l.remote != nil && l.remote.UID != pod.UID:
			next = podGone // another pod can have the name only once ours is gone
		case l.state == podTerminated && !terminal: // this is older than what is recorded
		default:
			l.remote = pod
			// A pod that has ended is deleted with no grace period.
			if grace := pod.DeletionGracePeriodSeconds; grace != nil && (*grace > 0 || !terminal) {
				l.deletedEarly = true
			}
			if terminal {
				next = podTerminated
			} else if l.state != podDiscovered {
				next = l.submissionState()
			}
		}
	case eventAbsent:
		next = podGone
	case eventReported:
		if l.ended() {
			next = podFinished
		}
	case eventRemove:
		next = podRemoving
	}
	l.state = max(l.state, next)
}

func (l *podLifecycle) submissionState() podState {
	switch {
	case l.neverSubmitted():
		return podUnsubmitted
	case l.remote == nil:
		return podUnobserved
	case isGated(l.remote):
		return podGated
	}
	return podReleased
}

func (l *podLifecycle) ended() bool { return l.state >= podTerminated }

// neverSubmitted reports whether no remote pod was seen, and the home pod's status shows no sign that one ran.
func (l *podLifecycle) neverSubmitted() bool {
	return l.remote == nil && provider.SubmissionOf(l.home).Stage != provider.Submitted && l.home.Status.Phase != v1.PodRunning &&
		!slices.ContainsFunc(allStatuses(l.home), func(c v1.ContainerStatus) bool { return c.ContainerID != "" })
}

// podAction is what a worker has to do for a pod in the remote cluster.
type podAction uint8

const (
	actionNone    podAction = iota
	actionLookUp            // ask the server for a pod that should exist
	actionCreate            // create the gated remote pod
	actionRelease           // record the remote pod at home, and then lift its gate
	actionUpdate            // pass on what has changed at home
	actionStop              // end the remote pod
)

// nextAction decides what to do. exists says that the watch or a request has just returned the remote pod.
func (l *podLifecycle) nextAction(exists bool) podAction {
	switch {
	case l.ended():
		return actionNone
	case l.state == podUnobserved, !exists && !l.neverSubmitted():
		return actionLookUp
	case l.state == podTerminating:
		return actionStop
	case l.state == podUnsubmitted:
		return actionCreate
	case l.state == podDiscovered, l.remote.DeletionTimestamp != nil:
		return actionNone
	case l.state == podGated:
		return actionRelease
	}
	return actionUpdate
}
