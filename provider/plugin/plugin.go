// Package plugin is a provider that hands each pod, as one job, to a program that
// speaks interLink's plugin protocol.
//
// The protocol has no watch, no list and no duplicate check. So statuses are polled,
// and each submission is claimed in the journal before it is sent.
package plugin

import (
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
)

const (
	workers = 16
	// drainTime is what a request in flight and its record get when the agent stops.
	drainTime = 1500 * time.Millisecond

	reasonUnsupported = "UnsupportedField"
)

type plugin struct {
	opts   Options
	host   provider.Host
	client *client
	store  store
	// identity begins the ID of each of this agent's attempts.
	identity string
	queue    workqueue.TypedDelayingInterface[types.UID]
	// turn is held by the request that is changing something.
	turn chan struct{}
	// pollSoon cuts the pause between two polls short.
	pollSoon chan struct{}

	mu   sync.Mutex
	jobs map[types.UID]*job
	backend
}

// Opener returns the plugin provider's Open, which does not need the plugin to be up.
func Opener(opts Options) provider.Open {
	opts = opts.withDefaults()
	return func(_ context.Context, host provider.Host) (provider.Provider, error) {
		client, err := newClient(opts)
		if err != nil {
			return nil, err
		}
		p := &plugin{
			opts: opts, host: host, client: client,
			store:    newStore(host.StateDir),
			identity: string(uuid.NewUUID()),
			turn:     make(chan struct{}, 1),
			pollSoon: make(chan struct{}, 1),
			jobs:     map[types.UID]*job{},
			backend:  backend{dialect: opts.Dialect, settled: opts.Dialect != Portable},
		}
		records, err := p.store.load(host.Log)
		if err != nil {
			return nil, fmt.Errorf("read the pods' records: %w", err)
		}
		p.queue = workqueue.NewTypedDelayingQueue[types.UID]()
		for _, r := range records {
			p.jobs[r.Pod.UID] = &job{uid: r.Pod.UID, record: r, patience: p.patienceAfter(opts.Timeout)}
			if r.Removed {
				p.queue.Add(r.Pod.UID)
			}
		}
		return p, nil
	}
}

func (p *plugin) Run(ctx context.Context) error {
	drain, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	var running sync.WaitGroup
	running.Go(func() { p.watch(ctx) })
	for range workers {
		running.Go(func() { p.work(lifetime{ctx, drain}) })
	}
	<-ctx.Done()
	p.queue.ShutDown()
	defer time.AfterFunc(drainTime, abort).Stop()
	running.Wait()
	return nil
}

func (p *plugin) Check(pod *v1.Pod) error {
	p.mu.Lock()
	dialect := p.dialect
	p.mu.Unlock()
	return p.opts.check(dialect, pod)
}

func (p *plugin) List(context.Context) ([]types.UID, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var uids []types.UID
	for uid, j := range p.jobs {
		if !j.Removed {
			uids = append(uids, uid)
		}
	}
	return uids, nil
}

func (p *plugin) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	p.mu.Lock()
	j := p.meet(pod)
	defer p.trySave(j)
	defer p.mu.Unlock()

	if j.source != nil && j.source.Generation != pod.Generation {
		j.refusal = nil
	}
	j.source, j.inputs = pod, in
	if j.refusal != nil {
		return provider.Status{}, j.refusal
	}
	p.queue.Add(j.uid)

	status := j.status()
	status.EphemeralContainers = refusedEphemerals(pod)
	if j.Stage == finished {
		p.holdBack(j, pod, &status)
	} else if j.Stage != unsent {
		image, resources := j.changes(pod)
		if resources {
			status.ResizeError = "a plugin cannot resize a job that has been submitted"
		}
		if image && !j.warnedOfImage {
			p.event(j, true, reasonUnsupported, "The new image is not used: a plugin cannot change a job that has been submitted")
		}
		j.warnedOfImage = image
	}
	return status, nil
}

// holdBack stands in for the back-off of a crash loop. A ReplicaSet replaces a
// finished pod at once, so a job that fails at once would flood the backend.
func (p *plugin) holdBack(j *job, pod *v1.Pod, status *provider.Status) {
	if pod.Spec.RestartPolicy != v1.RestartPolicyAlways || metav1.GetControllerOf(pod) == nil ||
		pod.Status.StartTime == nil || provider.IsTerminal(pod.Status.Phase) {
		return
	}
	left := time.Until(pod.Status.StartTime.Add(p.opts.settle))
	if left <= 0 {
		return
	}
	status.Phase = j.Containers.phase(false)
	if j.release != nil {
		j.release.Stop()
	}
	j.release = time.AfterFunc(left, func() { p.host.Observer.PodChanged(j.uid) })
}

func (p *plugin) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	p.mu.Lock()
	if p.jobs[pod.UID] == nil && !mayExist(provider.SubmissionOf(pod)) {
		p.mu.Unlock()
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	j := p.meet(pod)
	defer p.trySave(j)
	defer p.mu.Unlock()

	if !j.stopping() {
		j.stopBy, j.failures, j.retryAt = by, 0, time.Time{}
	} else if by.Before(j.stopBy) {
		j.stopBy = by
	}
	if j.Stage == unsent && !j.sending {
		if entry := provider.SubmissionOf(pod); p.isForeign(entry) {
			p.follow(j, entry)
		} else {
			j.finishUnsent()
		}
	}
	p.queue.Add(j.uid)
	return j.status(), nil
}

// Remove leaves /delete to the background, so that an outage keeps no finished pod.
func (p *plugin) Remove(_ context.Context, uid types.UID) error {
	p.mu.Lock()
	j := p.jobs[uid]
	if j == nil {
		p.mu.Unlock()
		return p.store.Remove(uid)
	}
	j.Removed, j.unsaved, j.failures, j.retryAt = true, true, 0, time.Time{}
	j.source, j.inputs = nil, nil
	p.mu.Unlock()
	p.queue.Add(uid)
	return p.save(j)
}

// meet returns the pod's job, and at first sight takes up what its status says.
func (p *plugin) meet(pod *v1.Pod) *job {
	j := p.jobs[pod.UID]
	if j == nil {
		j = &job{uid: pod.UID, record: record{Stage: unsent}, patience: p.patienceAfter(p.opts.Timeout)}
		j.setSpec(p.dialect, pod, nil)
		p.jobs[pod.UID] = j
	}
	if j.met {
		return j
	}
	j.met = true
	j.Containers.resume(&pod.Status)
	if j.Stage == unsent || j.Stage == unsure {
		// Of an orphan there is only the record. Else the journal has the last word.
		if pod.Name != "" {
			j.Stage = unsent
			p.follow(j, provider.SubmissionOf(pod))
		}
		if slices.ContainsFunc(j.Containers.all(), hasRun) {
			j.enter(accepted)
		}
	}
	if j.Stage != finished && j.Containers.over() {
		j.Cleared = j.Cleared || j.Stage == unsent
		j.enter(finished)
	}
	if j.watched() {
		p.hurryPoll()
	}
	return j
}

// obstruct shows why a pod is not getting on, if that is news.
func (p *plugin) obstruct(j *job, o *obstacle) {
	if j.obstacle == nil || *j.obstacle != *o {
		j.obstacle = o
		p.event(j, true, o.event, o.message)
		p.host.Observer.PodChanged(j.uid)
	}
}

// unobstruct takes back an obstacle that has this reason.
func (p *plugin) unobstruct(j *job, reason string) {
	if j.obstructedBy(reason) {
		j.obstacle = nil
		p.host.Observer.PodChanged(j.uid)
	}
}

func (p *plugin) event(j *job, warning bool, reason, message string) {
	p.host.Observer.Event(provider.Event{Pod: j.Pod, Warning: warning, Reason: reason, Message: message})
}
