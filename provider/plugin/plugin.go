// Package plugin is a provider that hands each pod, as one job, to a program that
// speaks interLink's plugin protocol.
//
// The protocol has no watch, no list and no duplicate check. So statuses are polled,
// and each submission is claimed in the journal before it is sent.
//
// state.go has the states of a pod. Sync, Stop and Remove only note what is wanted, and queue
// the pod. Workers (worker.go) then send the requests that its state calls for, and one
// poller (poll.go) asks for the status of all pods.
package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/records"
)

const (
	workers = 16
	// drainTimeout is how long a request in flight may go on when the agent stops.
	drainTimeout = 1500 * time.Millisecond

	reasonUnsupported = provider.ReasonUnsupportedField
	stoppedUnsent     = "The pod was stopped before its job was submitted"
)

type plugin struct {
	settings    *Settings
	host        provider.Host
	client      *client
	checkpoints records.Folder[jobCheckpoint]
	// identity begins the ID of each of this agent's attempts.
	identity string
	queue    workqueue.TypedDelayingInterface[types.UID]
	// writeLock is held for a /create or a /delete.
	writeLock chan struct{}
	// pollWanted cuts the pause between two polls short.
	pollWanted chan struct{}

	// mu guards the rest. The workers and the poller hold it throughout, except inside unlocked.
	mu      sync.Mutex
	jobs    map[types.UID]*podJob
	backend backendInfo
}

// Open implements provider.Settings. The plugin need not be up.
func (s *Settings) Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	client, err := newClient(s)
	if err != nil {
		return nil, err
	}
	p := &plugin{
		settings: s, host: host, client: client,
		checkpoints: checkpointFolder(host.StateDir),
		identity:    string(uuid.NewUUID()),
		writeLock:   make(chan struct{}, 1),
		pollWanted:  make(chan struct{}, 1),
		jobs:        map[types.UID]*podJob{},
		backend:     backendInfo{dialect: s.Dialect, dialectFinal: s.Dialect != Portable},
	}
	if err := p.restore(); err != nil {
		return nil, fmt.Errorf("read the pods' records: %w", err)
	}
	p.queue = workqueue.NewTypedDelayingQueue[types.UID]()
	for uid, j := range p.jobs {
		if j.state == stateRemoving {
			p.queue.Add(uid)
		}
	}
	return p, nil
}

func (p *plugin) Run(ctx context.Context) error {
	drain, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	var running sync.WaitGroup
	running.Go(func() { p.runPoller(ctx) })
	for range workers {
		running.Go(func() { p.runWorker(workerContext{ctx, drain}) })
	}
	<-ctx.Done()
	p.queue.ShutDown()
	defer time.AfterFunc(drainTimeout, abort).Stop()
	running.Wait()
	return nil
}

func (p *plugin) Check(pod *v1.Pod) error {
	p.mu.Lock()
	dialect := p.backend.dialect
	p.mu.Unlock()
	return p.settings.check(dialect, pod)
}

func (p *plugin) List(context.Context) ([]types.UID, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var uids []types.UID
	for uid, j := range p.jobs {
		if !j.state.removed() {
			uids = append(uids, uid)
		}
	}
	return uids, nil
}

func (p *plugin) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	p.mu.Lock()
	j := p.getOrAdoptJob(pod)
	defer p.trySave(j)
	defer p.mu.Unlock()

	if j.pod != nil && j.pod.Generation != pod.Generation {
		p.transition(j, onSpecChanged)
	}
	j.pod, j.inputs = pod, in
	if j.state == stateRefused {
		return provider.Status{}, j.refusal
	}
	p.queue.Add(j.uid)

	status := j.status()
	status.EphemeralContainers = refusedEphemerals(pod)
	if j.state.finished() {
		p.delayEnd(j, pod, &status)
	} else if !j.state.unsent() {
		image, resources := j.changes(pod)
		if resources {
			status.ResizeError = "a plugin cannot resize a job that has been submitted"
		}
		if image && !j.warnedOfImage {
			p.warn(j, reasonUnsupported, "The new image is not used: a plugin cannot change a job that has been submitted")
		}
		j.warnedOfImage = image
	}
	return status, nil
}

// delayEnd keeps a pod that has just started from showing as finished, in place of CrashLoopBackOff. A ReplicaSet
// replaces a finished pod at once, so a job that fails at once would flood the backend.
func (p *plugin) delayEnd(j *podJob, pod *v1.Pod, status *provider.Status) {
	if pod.Spec.RestartPolicy != v1.RestartPolicyAlways || metav1.GetControllerOf(pod) == nil ||
		pod.Status.StartTime == nil || provider.IsTerminal(pod.Status.Phase) {
		return
	}
	left := time.Until(pod.Status.StartTime.Add(p.settings.settle))
	if left <= 0 {
		return
	}
	status.Phase = j.containers.phase(false)
	if j.endTimer != nil {
		j.endTimer.Stop()
	}
	j.endTimer = time.AfterFunc(left, func() { p.host.Observer.PodChanged(j.uid) })
}

func (p *plugin) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	p.mu.Lock()
	if p.jobs[pod.UID] == nil && !mayExist(provider.SubmissionOf(pod)) {
		p.mu.Unlock()
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	j := p.getOrAdoptJob(pod)
	defer p.trySave(j)
	defer p.mu.Unlock()

	if !j.stopping() {
		j.stopBy = by
		p.resetBackoff(j)
	} else if by.Before(j.stopBy) {
		j.stopBy = by
	}
	if j.state.is(stateUnsubmitted, stateRefused) {
		if entry := provider.SubmissionOf(pod); p.isForeign(entry) {
			p.applyJournal(j, entry)
		} else {
			p.finish(j, stoppedUnsent)
		}
	}
	p.queue.Add(j.uid)
	return j.status(), nil
}

// Remove leaves /delete to the background, so that an outage does not hold up the deletion of a finished pod.
func (p *plugin) Remove(_ context.Context, uid types.UID) error {
	p.mu.Lock()
	j := p.jobs[uid]
	if j == nil {
		p.mu.Unlock()
		return p.checkpoints.Remove(uid)
	}
	p.transition(j, onRemove)
	p.resetBackoff(j)
	j.pod, j.inputs = nil, nil
	p.mu.Unlock()
	p.queue.Add(uid)
	return p.save(j)
}

// unlocked releases p.mu for a call that may block, so any pod's state may have changed when it returns.
func (p *plugin) unlocked(call func()) {
	p.mu.Unlock()
	defer p.mu.Lock()
	call()
}

func (p *plugin) track(j *podJob) {
	j.searchTimeout = p.searchTimeout(p.settings.Timeout)
	p.resetBackoff(j)
	p.jobs[j.uid] = j
}

// getOrAdoptJob returns the pod's job. The first call for a pod reads from its status what earlier agents have done.
func (p *plugin) getOrAdoptJob(pod *v1.Pod) *podJob {
	j := p.jobs[pod.UID]
	if j == nil {
		j = &podJob{uid: pod.UID, state: stateUnsubmitted, outline: p.backend.dialect.outline(pod, nil), containers: newContainerStatuses(pod)}
		p.track(j)
	}
	if j.adopted {
		return j
	}
	j.adopted = true
	// Of a pod that has left the API server, the agent has only the UID.
	orphan := pod.Name == ""
	if !orphan {
		j.textLimit = textLimitOf(pod)
	}
	j.containers.resume(&pod.Status)
	if j.state.is(stateUnsubmitted, stateUnconfirmed) {
		// The journal overrides the checkpoint.
		if !orphan {
			p.applyJournal(j, provider.SubmissionOf(pod))
		}
		if slices.ContainsFunc(j.containers.all(), hasRun) {
			p.transition(j, onJobFound)
		}
	}
	if j.containers.done() {
		p.transition(j, onEnded)
	}
	if j.state.polled() {
		p.pollSoon()
	}
	return j
}

// finish ends the pod, with a message for the containers whose exit is not known.
func (p *plugin) finish(j *podJob, message string) {
	j.containers.abandon(message, now())
	p.transition(j, onEnded)
}

func (p *plugin) setWaitingReason(j *podJob, reason, message string) {
	p.setWaiting(j, waitingReason{reason: reason, message: message})
}

// setWaiting shows why a pod makes no progress, with a warning event if that has changed.
func (p *plugin) setWaiting(j *podJob, why waitingReason) {
	if j.waiting == nil || *j.waiting != why {
		j.waiting = &why
		p.warn(j, cmp.Or(why.eventReason, why.reason), why.message)
		p.host.Observer.PodChanged(j.uid)
	}
}

func (p *plugin) clearWaitingReason(j *podJob, reason string) {
	if j.waitsFor(reason) {
		j.waiting = nil
		p.host.Observer.PodChanged(j.uid)
	}
}

func (p *plugin) event(j *podJob, reason, message string) {
	p.host.Observer.Event(provider.Event{Pod: j.outline, Reason: reason, Message: message})
}

func (p *plugin) warn(j *podJob, reason, message string) {
	p.host.Observer.Event(provider.Event{Pod: j.outline, Warning: true, Reason: reason, Message: message})
}
