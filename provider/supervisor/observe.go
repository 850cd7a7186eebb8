package supervisor

import (
	"bytes"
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
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// The kubelet's limits on termination messages.
const (
	messageBytes    = 4 << 10
	podMessageBytes = 12 << 10
	messageLogLines = 80
	messageLogBytes = 2 << 10
)

// A container counts as started only once it has lasted this long. Otherwise one
// that crashes at once would be Ready for an instant, and move a rollout on.
const steadyAfterStart, steadyAfterRestart = 15 * time.Millisecond, time.Second

// runChanges holds the containers of which the keeper has had news, so that a step
// need not read the records of the others. The keeper's client never waits for a pod's lock.
type runChanges struct {
	mu         sync.Mutex
	containers sets.Set[string]
	// complete is false while news may have been missed.
	complete bool
}

func (c *runChanges) add(container string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.containers == nil {
		c.containers = sets.New[string]()
	}
	c.containers.Insert(container)
}

func (c *runChanges) addAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.complete = false
}

func (c *runChanges) take() (containers sets.Set[string], all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	containers, all = c.containers, !c.complete
	c.containers, c.complete = nil, true
	return containers, all
}

// observe brings the record up to date with what the keeper has seen.
func (p *pod) observe() error {
	changed, all := p.changes.take()
	for _, m := range Members(p.Pod) {
		h := p.Containers[m.Name]
		if h == nil {
			continue
		}
		watched := h.Next
		if watched == nil {
			watched = h.Current
		}
		if !watched.alive() || h.Next == nil && !all && !changed.Has(m.Name) {
			continue
		}
		state, err := p.keeper.State(p.container(m, watched).ID)
		if err != nil {
			p.changes.addAll()
			return fmt.Errorf("container %s: %w", m.Name, err)
		}
		if state.Damage != "" {
			p.warn(m.Name, ReasonDamagedRecord, "A damaged record of the container was set aside: "+state.Damage)
		}
		if state.ExitCode == proc.StartErrorCode && state.StartError == "" {
			state.StartError = p.runtime.ExitInfo(p.container(m, watched)).StartError
		}
		if watched == h.Next {
			if state.Phase == keeper.Absent || state.Phase == keeper.Running && watched.inLauncher {
				continue
			}
			p.noteLaunch(m, h, state)
		}
		if state.Phase != keeper.Running {
			p.noteExit(m, watched, state)
			// Runs that ended with their keeper still count as alive when the agent starts.
			p.noticeLostSandbox()
		}
	}
	return nil
}

func (p *pod) noteLaunch(m Member, h *history, state keeper.State) {
	launched := h.Next
	launched.PID, launched.StartedAt = state.PID, state.StartedAt
	launched.Since = p.steadyPast(state.StartedAt, launched.Since)
	// The keeper's time is from before the runtime's work, which takes seconds on a busy node.
	if launched.launchedHere && state.Phase == keeper.Running {
		launched.Since = p.now()
	}
	launched.SteadyAt = p.now().Add(steadyAfterStart)
	if h.Current != nil {
		launched.SteadyAt = launched.Since.Add(steadyAfterRestart)
	}
	// A first run with no hook or probe to wait for is saved in a moment, as started.
	soonSaved := h.Current == nil && launched.PostStartDone && m.StartupProbe == nil
	*h = history{Current: launched, Previous: h.Current}
	p.lagging = true
	p.unsaved = p.unsaved || !soonSaved
	if start := (job{jobStart, m.Name}); !p.jobs[start].running {
		delete(p.jobs, start) // it was taken for failed, but the keeper had heard
	}
	if state.StartError != "" {
		p.warn(m.Name, "Failed", "Error: "+state.StartError)
		return
	}
	p.log.Info("container started", "container", m.Name, "restarts", h.Current.Attempt)
	p.inform(m.Name, "Started", "Started container "+m.Name)
}

func (p *pod) noteExit(m Member, r *run, state keeper.State) {
	container := p.container(m, r)
	left := p.runtime.ExitInfo(container)
	r.CPU = max(r.CPU, left.CPUNanoseconds)
	exit := &v1.ContainerStateTerminated{ExitCode: int32(state.ExitCode), Reason: "Error"}
	switch {
	case state.Phase == keeper.Absent || state.Lost:
		exit = provider.UnknownExit()
	case state.StartError != "":
		exit.Reason, exit.Message = "StartError", state.StartError
	default:
		if exit.ExitCode == 0 {
			exit.Reason = "Completed"
		} else if left.OOMKilled {
			exit.Reason = "OOMKilled"
		}
		exit.Message = p.terminationMessage(m, r, left.MessageFile, exit.ExitCode)
	}
	finishedAt := state.FinishedAt
	if finishedAt.IsZero() {
		finishedAt = time.Now()
	}
	r.EndedAt = p.steadyPast(finishedAt, r.Since)
	p.EndedCPU += r.CPU
	exit.ContainerID = p.runtime.Name() + "://" + container.ContainerID
	if finishedAt.Before(r.StartedAt) {
		// The wall clock has stepped back.
		finishedAt = r.StartedAt.Add(max(r.EndedAt.Sub(r.Since), time.Second))
	}
	exit.StartedAt, exit.FinishedAt = metav1.NewTime(r.StartedAt), metav1.NewTime(finishedAt)
	r.Exit, p.unsaved = exit, true
	p.log.Info("container ended", "container", m.Name, "exitCode", exit.ExitCode, "reason", exit.Reason)

	if ended := p.runEnded[container.ID]; ended != nil {
		close(ended)
		delete(p.runEnded, container.ID)
	}
}

func (p *pod) terminationMessage(m Member, r *run, file string, exitCode int32) string {
	message, err := readTail(file, messageBytes)
	if err != nil {
		p.log.Warn("cannot read the termination message", "container", m.Name, "error", err)
	}
	if len(message) == 0 && exitCode != 0 && m.TerminationMessagePolicy == v1.TerminationMessageFallbackToLogsOnError {
		tail := lastBytes{limit: messageLogBytes}
		options := provider.LogOptions{TailLines: new(int64(messageLogLines))}
		if err := crilog.Read(p.life, p.logPath(p.Pod, m.Name, r.Attempt), options, nil, &tail); err != nil {
			p.log.Warn("cannot read the log for the termination message", "container", m.Name, "error", err)
		}
		message = tail.data
	}
	message = message[:min(len(message), podMessageBytes/memberCount(p.Pod))]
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
