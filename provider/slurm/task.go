package slurm

import (
	"context"
	"errors"
	"time"
)

const (
	maxFolderCalls = 16

	firstRetryDelay = 500 * time.Millisecond
	maxRetryDelay   = 10 * time.Second
	// Registries count requests, so pulls back off as the kubelet's do.
	firstPullDelay = 10 * time.Second
	maxPullDelay   = 5 * time.Minute
	maxSubmitDelay = 2 * time.Minute
)

// task names something slow that is done for a pod. Each runs once at a time, and none waits
// for another, so a hanging folder holds up neither the link nor a cancellation.
type task struct {
	kind taskKind
	// container is set for taskPull.
	container string
}

type taskKind string

const (
	taskPull    taskKind = "pull"
	taskVerify  taskKind = "verify"
	taskResolve taskKind = "resolve"
	taskRequest taskKind = "request"
	taskCompose taskKind = "compose"
	taskWrite   taskKind = "write"
	taskSend    taskKind = "send"
	taskSubmit  taskKind = "submit"
	taskJournal taskKind = "journal"
	taskRead    taskKind = "read"
	taskClaim   taskKind = "claim"
	taskRetire  taskKind = "retire"
	taskRemove  taskKind = "remove"
)

// retryDelay is how long to wait after this many failures in a row.
func (k taskKind) retryDelay(failures int) time.Duration {
	first, limit := firstRetryDelay, maxRetryDelay
	switch k {
	case taskPull:
		first, limit = firstPullDelay, maxPullDelay
	case taskSubmit:
		first, limit = time.Second, maxSubmitDelay
	}
	return min(first<<min(failures-1, 16), limit)
}

type taskState struct {
	running bool
	// failures counts those since the last success, and err is the last.
	failures int
	err      error
	retryAt  time.Time
}

// work is the slow part of a task, and runs with no lock held. Its commit, unless nil, is
// then called with the lock held, after an error too, and notes what was learned.
type work func() (commit func(), err error)

// start begins a task, unless it is running or backing off. prepare is called with the lock held.
func (p *slurmProvider) start(j *podJob, m *moment, t task, prepare func(*podJob) work) {
	state := j.tasks[t]
	clears := t.kind == taskRetire || t.kind == taskRemove
	if p.closing && !clears || state.running || !m.reached(state.retryAt) {
		return
	}
	state.running = true
	j.tasks[t] = state
	run := prepare(j)
	p.busy++
	go func() {
		commit, err := run()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.endTask(j, t, err)
		if commit != nil {
			commit()
		}
		p.step(j)
		p.noteIdle()
	}()
}

// noteIdle ends what was counted in busy.
func (p *slurmProvider) noteIdle() {
	p.busy--
	if p.closing && p.busy == 0 {
		p.endLife()
	}
}

func (p *slurmProvider) endTask(j *podJob, t task, err error) {
	if err == nil {
		delete(j.tasks, t)
		return
	}
	failures := j.tasks[t].failures + 1
	j.tasks[t] = taskState{failures: failures, err: err, retryAt: time.Now().Add(t.kind.retryDelay(failures))}
	// The failures of these are the pod's own affair, and show in its status.
	shown := t.kind == taskPull || t.kind == taskResolve
	if failures == 1 && !shown && !p.closing && !errors.Is(err, context.Canceled) {
		p.host.Log.Warn("a step of a pod's job failed; retrying", "uid", j.uid, "step", t.kind, "error", err)
	}
}

func (j *podJob) skipBackOff(t task) {
	if state, known := j.tasks[t]; known {
		state.retryAt = time.Time{}
		j.tasks[t] = state
	}
}

func (j *podJob) running(kind taskKind) bool { return j.tasks[task{kind: kind}].running }

// inFolder makes a call to the shared folder.
func (p *slurmProvider) inFolder(call func() error) error {
	if err := p.folderSlots.Acquire(p.life, 1); err != nil {
		return err
	}
	defer p.folderSlots.Release(1)
	return call()
}
