package supervisor

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// pod carries out plan's decisions for one pod. While idle it holds no goroutine.
type pod struct {
	*Supervisor
	log     *slog.Logger
	start   *startTrace
	uid     types.UID
	changes runChanges
	batcher batcher
	// createdFor is the version of the pod for which a container was last created.
	createdFor atomic.Pointer[v1.Pod]

	// mu guards all below, the record's runs included.
	mu sync.Mutex
	*record
	unsaved bool
	// lagging says that the disk lacks something that the next agent would find out
	// again. While the pod settles, that waits for the next save.
	lagging bool
	// saves counts those that succeeded.
	saves int
	// inputs is nil until the first Sync, which an ending pod may never get.
	inputs  provider.Inputs
	volumes volumeState
	jobs    map[job]jobState
	probes  map[probeKey]context.CancelFunc
	// runEnded holds a channel for each live run whose log is being followed.
	runEnded map[string]chan struct{}
	wake     *time.Timer
	// suspendBy is not in the record, so that the next agent starts the pod again.
	suspendBy time.Time
}

func (s *Supervisor) newPod(r *record) *pod {
	start := &startTrace{}
	return &pod{
		Supervisor: s,
		log:        slog.New(tracedHandler{s.log.Handler(), start}).With("pod", r.Pod.Namespace+"/"+r.Pod.Name, "uid", r.Pod.UID),
		start:      start,
		uid:        r.Pod.UID,
		record:     r,
		jobs:       map[job]jobState{},
		probes:     map[probeKey]context.CancelFunc{},
		runEnded:   map[string]chan struct{}{},
	}
}

// step observes, then plans and acts until there is nothing more to do for now.
func (p *pod) step() (provider.Status, error) {
	if p.ending() {
		p.start.Store(nil)
	}
	p.batcher.members.Store(int32(memberCount(p.Pod)))
	if err := p.observe(); err != nil {
		return provider.Status{}, err
	}
	p.noticeOutdatedSandbox()
	p.failIfInterrupted()
	for {
		d := plan(p.observed(), p.now())
		if len(d.actions) > 0 {
			for _, a := range d.actions {
				a.apply(p)
			}
			continue
		}
		p.vouch()
		p.runProbes(d.probes)
		// Nothing starts without its own save, so a full disk need not hide a pod's
		// status or keep it from stopping.
		if p.unsaved || !d.status.Settling {
			if err := p.save(); err != nil {
				p.log.Error("the pod's record is out of date on disk", "error", err)
				if retry := p.now().Add(slowestRetry); d.wakeAt.IsZero() || retry.Before(d.wakeAt) {
					d.wakeAt = retry
				}
			}
		}
		p.wakeAt(d.wakeAt)
		select {
		case p.stepped <- struct{}{}:
		default:
		}
		return d.status, nil
	}
}

func (p *pod) observed() observed {
	o := observed{record: p.record, jobs: p.jobs, suspendBy: p.suspendBy, scheme: p.runtime.Name()}
	written := p.volumes.written
	if p.inputs != nil {
		o.filesStale = written == nil || *written != p.wantedFiles()
		// A write that failed is retried with its own back-off.
		if p.volumes.tried != p.wantedFiles() {
			o.refreshAt = p.refreshAt()
		}
	}
	if written != nil {
		o.membersMounted = written.members
	}
	return o
}

func (p *pod) save() error {
	if !p.unsaved && !p.lagging {
		return nil
	}
	err := p.store.saveSlim(p.record)
	p.unsaved, p.lagging = err != nil, false
	if err == nil {
		p.saves++
	}
	return err
}

func (p *pod) wakeAt(at time.Time) {
	if p.wake != nil {
		p.wake.Stop()
		p.wake = nil
	}
	if !at.IsZero() {
		p.wake = time.AfterFunc(at.Sub(p.now()), p.requestStep)
	}
}

func (p *pod) inform(container, reason, message string) {
	p.observer.Event(provider.Event{Pod: p.Pod, Container: container, Reason: reason, Message: message})
}

func (p *pod) warn(container, reason, message string) {
	p.observer.Event(provider.Event{Pod: p.Pod, Container: container, Warning: true, Reason: reason, Message: message})
}
