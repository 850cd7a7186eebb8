package supervisor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

// A container counts as started only once it has lasted this long. Otherwise one
// that crashes at once would be Ready for an instant, and move a rollout on.
const steadyAfterStart, steadyAfterRestart = 15 * time.Millisecond, time.Second

// inspectTimeout bounds one call of Runtime.Inspect.
const inspectTimeout = 30 * time.Second

// allContainers stands in runChanges for every container of the pod.
const allContainers = ""

// runChanges holds the containers that may have changed, so that a step need not inspect
// the others. Its lock is its own, so that a runtime's Watch never waits for a step.
type runChanges struct {
	mu         sync.Mutex
	containers sets.Set[string]
}

func (c *runChanges) add(container string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.containers.Insert(container)
}

func (c *runChanges) take() sets.Set[string] {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := c.containers
	c.containers = sets.New[string]()
	return taken
}

// inspection is what the runtime says of one run.
type inspection struct {
	spec      PodContainer
	run       *containerRun
	container Container
	state     State
	// exitInfo is set for a run that is over.
	exitInfo ExitInfo
}

// observe brings the checkpoint up to date with what the runtime has seen. It is called
// with the worker locked, but unlocks it while it asks the runtime, which may hang. It
// therefore goes on until no container has changed in the meantime.
func (w *podWorker) observe() error {
	for first := true; ; first = false {
		inspections := w.runsToInspect(first)
		if len(inspections) == 0 {
			return nil
		}
		w.mu.Unlock()
		err := w.inspect(inspections)
		w.mu.Lock()
		if err != nil {
			w.changes.add(allContainers)
			return err
		}
		for _, found := range inspections {
			w.recordInspection(found)
		}
	}
}

// runsToInspect returns the live runs that may have changed and, with starting, all that are being started.
func (w *podWorker) runsToInspect(starting bool) []inspection {
	changed := w.changes.take()
	if !starting && len(changed) == 0 {
		return nil
	}
	var inspections []inspection
	for _, ctr := range PodContainers(w.checkpoint.Pod) {
		history := w.checkpoint.Containers[ctr.Name]
		if history == nil {
			continue
		}
		run := cmp.Or(history.Next, history.Current)
		if run.alive() && (changed.HasAny(allContainers, ctr.Name) || starting && run == history.Next) {
			inspections = append(inspections, inspection{spec: ctr, run: run, container: w.container(ctr, run)})
		}
	}
	return inspections
}

func (w *podWorker) inspect(inspections []inspection) error {
	for i := range inspections {
		found := &inspections[i]
		ctx, cancel := context.WithTimeout(w.supervisor.lifetime, inspectTimeout)
		state, err := w.runtime.Inspect(ctx, found.container.ID)
		cancel()
		if err != nil {
			return fmt.Errorf("container %s: %w", found.spec.Name, err)
		}
		if state.Phase == Exited {
			found.exitInfo = w.runtime.ExitInfo(found.container)
		}
		if state.ExitCode == proc.StartErrorCode {
			state.StartError = cmp.Or(state.StartError, found.exitInfo.StartError)
		}
		if state.StartError != "" {
			state.ExitCode = cmp.Or(state.ExitCode, proc.StartErrorCode)
		}
		found.state = state
	}
	return nil
}

func (w *podWorker) recordInspection(found inspection) {
	ctr, state := found.spec, found.state
	if state.DamagedRecord != "" {
		w.warning(ctr.Name, ReasonDamagedRecord, "A damaged record of the container was set aside: "+state.DamagedRecord)
	}
	history := w.checkpoint.Containers[ctr.Name]
	switch found.run {
	case history.Next:
		if state.Phase == Absent {
			return
		}
		w.recordLaunch(ctr, history, state)
	case history.Current:
	default:
		// Another try at the start has replaced the run, and will be inspected in its turn.
		return
	}
	if state.Phase != Running {
		w.recordExit(found)
		// After a reboot, runs count as alive until the runtime has found them gone, which may be after Open.
		w.renewSandboxIfLost()
	}
}

func (w *podWorker) recordLaunch(ctr PodContainer, history *containerHistory, state State) {
	c, launched := w.checkpoint, history.Next
	launched.PID = state.PID
	launched.StartedAt = cmp.Or(state.StartedAt, time.Now())
	launched.Since = c.steadyPast(launched.StartedAt, launched.Since)
	// StartedAt may be from before the runtime's work, which takes seconds on a busy node.
	if launched.launchedHere && state.Phase == Running {
		launched.Since = c.now()
	}
	launched.SteadyAt = c.now().Add(steadyAfterStart)
	if history.Current != nil {
		launched.SteadyAt = launched.Since.Add(steadyAfterRestart)
	}
	// A first run with no hook or probe to wait for is saved in a moment, as started.
	savedSoon := history.Current == nil && launched.PostStartDone && ctr.StartupProbe == nil
	*history = containerHistory{Current: launched, Previous: history.Current}
	w.dirty = true
	w.mustSave = w.mustSave || !savedSoon
	// A start that returned an error may have gone through all the same.
	if start := (opKey{opStart, ctr.Name}); !w.operations[start].running {
		delete(w.operations, start)
	}
	if state.StartError != "" {
		if launched.Attempt == 0 {
			_ = timing.RecordUserNamespace(context.Background(), w.checkpoint.Pod, timing.StartContainer, errors.New(state.StartError))
		}
		w.warning(ctr.Name, "Failed", "Error: "+state.StartError)
		return
	}
	w.log.Info("container started", "container", ctr.Name, "restarts", launched.Attempt)
	w.event(ctr.Name, "Started", "Started container "+ctr.Name)
}

func (w *podWorker) recordExit(found inspection) {
	ctr, run, state := found.spec, found.run, found.state
	exit := &v1.ContainerStateTerminated{ExitCode: int32(state.ExitCode), Reason: "Error"}
	switch {
	case state.Phase == Absent || state.Lost:
		exit = provider.UnknownExit()
	case state.StartError != "":
		exit.Reason = "StartError"
		exit.Message = state.StartError
	default:
		if exit.ExitCode == 0 {
			exit.Reason = "Completed"
		} else if found.exitInfo.OOMKilled {
			exit.Reason = "OOMKilled"
			w.checkpoint.OOMKilledRuns++
		}
		exit.Message = w.terminationMessage(ctr, run, found.exitInfo.MessageFile, exit.ExitCode)
	}
	finishedAt := cmp.Or(state.FinishedAt, time.Now())
	run.EndedAt = w.checkpoint.steadyPast(finishedAt, run.Since)
	if finishedAt.Before(run.StartedAt) {
		// The wall clock has stepped back.
		finishedAt = run.StartedAt.Add(max(run.EndedAt.Sub(run.Since), time.Second))
	}
	exit.ContainerID = w.supervisor.config.Name + "://" + found.container.ContainerID
	exit.StartedAt = metav1.NewTime(run.StartedAt)
	exit.FinishedAt = metav1.NewTime(finishedAt)
	run.Exit = exit
	run.Offline = run.Offline || w.isOffline()
	run.CPU = max(run.CPU, found.exitInfo.CPUNanoseconds)
	w.checkpoint.EndedCPU += run.CPU
	w.mustSave = true
	w.log.Info("container ended", "container", ctr.Name, "exitCode", exit.ExitCode, "reason", exit.Reason)

	if ended := w.runEnded[found.container.ID]; ended != nil {
		close(ended)
		delete(w.runEnded, found.container.ID)
	}
}

// The kubelet's limits on termination messages.
const (
	messageBytes    = 4 << 10
	podMessageBytes = 12 << 10
	messageLogLines = 80
	messageLogBytes = 2 << 10
)

func (w *podWorker) terminationMessage(ctr PodContainer, r *containerRun, file string, exitCode int32) string {
	message, err := readTail(file, messageBytes)
	if err != nil {
		w.log.Warn("cannot read the termination message", "container", ctr.Name, "error", err)
	}
	if len(message) == 0 && exitCode != 0 && ctr.TerminationMessagePolicy == v1.TerminationMessageFallbackToLogsOnError {
		tail := lastBytes{limit: messageLogBytes}
		options := provider.LogOptions{TailLines: new(int64(messageLogLines))}
		if err := crilog.Read(w.supervisor.lifetime, w.supervisor.logPath(w.checkpoint.Pod, ctr.Name, r.Attempt), options, nil, &tail); err != nil {
			w.log.Warn("cannot read the log for the termination message", "container", ctr.Name, "error", err)
		}
		message = tail.data
	}
	message = message[:min(len(message), podMessageBytes/containerCount(w.checkpoint.Pod))]
	return strings.ToValidUTF8(string(message), "\uFFFD")
}

func readTail(path string, limit int64) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(file, max(0, info.Size()-limit), limit))
}

// lastBytes is a writer that keeps only the end of what it is given.
type lastBytes struct {
	data  []byte
	limit int
}

func (l *lastBytes) Write(p []byte) (int, error) {
	l.data = append(l.data, p...)
	if extra := len(l.data) - l.limit; extra > 0 {
		l.data = bytes.Clone(l.data[extra:])
	}
	return len(p), nil
}
