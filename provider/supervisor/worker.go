package supervisor

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// podWorker carries out plan's decisions for one pod. While idle it holds no goroutine.
type podWorker struct {
	supervisor *Supervisor
	runtime    *fullRuntime
	uid        types.UID
	log        *slog.Logger
	trace      *startTrace
	changes    runChanges
	queue      stepQueue
	metrics    podMetrics
	// createdFor is the version of the pod for which a container was last created.
	createdFor atomic.Pointer[v1.Pod]
	// reconnected and imagesAdded hold a call of Reconnected and of RetryPulls until the next step.
	reconnected, imagesAdded atomic.Bool

	// mu guards all below, the checkpoint's runs included.
	mu         sync.Mutex
	checkpoint *podCheckpoint
	// mustSave marks unsaved changes that the next step has to save.
	mustSave bool
	// dirty marks unsaved changes that a restart can derive again. They are saved once
	// the pod has settled, or with the next change that must be.
	dirty bool
	// saves counts the saves that succeeded.
	saves int
	// removed says that the checkpoint has been deleted, and must not be saved again.
	removed bool

	// inputs is nil until the first Sync, which may never come.
	inputs provider.Inputs
	// inputsDueAt is firstSyncTimeout after Open.
	inputsDueAt time.Time
	// waitLogged says that the log has said why the pod needs its inputs.
	waitLogged bool
	// sandboxComplete says that RefreshSandbox has nothing more to add.
	sandboxComplete bool
	// suspendBy is not in the checkpoint, so that the next Supervisor starts the pod again.
	suspendBy time.Time

	volumes    volumeState
	operations map[opKey]opState
	probes     map[probeKey]context.CancelFunc
	// runEnded holds a channel for each live run whose log is being followed.
	runEnded map[string]chan struct{}
	// timer asks for the next step that no event would.
	timer    *time.Timer
	lastStep stepResult
	// stepDone is closed by the next step. It is nil unless a Sync or a Stop waits for that.
	stepDone chan struct{}
	// stalled says that a Sync or a Stop has given up on the next step. Later calls do not
	// wait for it, so that a hung runtime does not tie up the agent's workers.
	stalled bool
}

func (s *Supervisor) newWorker(checkpoint *podCheckpoint) *podWorker {
	pod, trace := checkpoint.Pod, &startTrace{}
	return &podWorker{
		supervisor: s,
		runtime:    s.runtime,
		uid:        pod.UID,
		log:        slog.New(tracedHandler{s.log.Handler(), trace}).With("pod", pod.Namespace+"/"+pod.Name, "uid", pod.UID),
		trace:      trace,
		changes:    runChanges{containers: sets.New(allContainers)},
		checkpoint: checkpoint,
		operations: map[opKey]opState{},
		probes:     map[probeKey]context.CancelFunc{},
		runEnded:   map[string]chan struct{}{},
	}
}

// restore brings a checkpoint that was read from disk up to date with the host.
func (w *podWorker) restore() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.checkpoint.Epoch.IsZero() || w.checkpoint.Sandbox.BootID != w.supervisor.bootID {
		w.checkpoint.setClock()
		w.dirty = true
	}
	w.inputsDueAt = w.checkpoint.now().Add(firstSyncTimeout)
	if err := w.observe(); err != nil {
		// The pod's steps try again.
		w.log.Error("cannot read the state of the pod's containers", "error", err)
	}
	w.renewSandboxIfLost()
	w.followNodeIPs()
}

func (w *podWorker) setDesired(pod *v1.Pod, inputs provider.Inputs) {
	// The next Supervisor needs the deadline to know what it may restart without a Sync.
	if !ptr.Equal(pod.Spec.ActiveDeadlineSeconds, w.checkpoint.Pod.Spec.ActiveDeadlineSeconds) ||
		!activeDeadline(pod).Equal(activeDeadline(w.checkpoint.Pod)) {
		w.dirty = true
	}
	switch {
	case w.checkpoint.Finished:
		// Nothing is left to retry.
	case w.inputs == nil:
		w.retryNow(isStart)
	case !sameInputs(w.inputs, inputs):
		if inputs.LastKnown() {
			w.cancelFetches()
		}
		w.retryNow(func(opKind, opState) bool { return true })
		w.renewVolumes()
	}
	w.checkpoint.Pod = pod
	w.inputs = inputs
	w.retryMountIfChanged()
}

func (w *podWorker) planInput() planInput {
	in := planInput{checkpoint: w.checkpoint, operations: w.operations, suspendBy: w.suspendBy, scheme: w.supervisor.config.Name}
	if w.inputs == nil {
		in.offline = w.offlineState()
		return in
	}
	written, wanted := w.volumes.written, w.wantedFiles()
	in.filesStale = written == nil || *written != wanted
	// A write that failed is retried with its own back-off.
	if w.volumes.tried != wanted {
		in.refreshAt = w.refreshAt()
	}
	in.renewingVolumes = w.volumes.renewed != w.volumes.renewals
	if written != nil {
		in.containersMounted = written.containers
	}
	return in
}

func (w *podWorker) save() error {
	if w.removed || !w.mustSave && !w.dirty {
		return nil
	}
	if err := w.supervisor.store.save(w.checkpoint); err != nil {
		w.mustSave = true
		return err
	}
	w.mustSave, w.dirty = false, false
	w.saves++
	return nil
}

// close saves what is unsaved, once the last step is over.
func (w *podWorker) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopTimer()
	if err := w.save(); err != nil {
		w.log.Error("the pod's record is out of date on disk", "error", err)
	}
}

func (w *podWorker) event(container, reason, message string) {
	w.supervisor.recordEvent(provider.Event{Pod: w.checkpoint.Pod, Container: container, Reason: reason, Message: message})
}

func (w *podWorker) warning(container, reason, message string) {
	w.supervisor.recordEvent(provider.Event{Pod: w.checkpoint.Pod, Container: container, Warning: true, Reason: reason, Message: message})
}

// container names a run to the runtime.
func (w *podWorker) container(ctr PodContainer, r *containerRun) Container {
	return Container{
		Pod: w.checkpoint.Pod, Spec: ctr.Container, PID: r.PID,
		ID: runID(w.checkpoint.Pod.UID, ctr.Name, r.Attempt), ContainerID: w.checkpoint.containerID(ctr.Name, r),
	}
}

func (s *Supervisor) logPath(pod *v1.Pod, container string, attempt int32) string {
	return filepath.Join(s.runtime.LogDir(pod), container, fmt.Sprintf("%d.log", attempt))
}
