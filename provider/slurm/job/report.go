//go:build linux

package job

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	maxEvents       = 64
	maxEventMessage = 2 << 10

	// savePeriod is the least time between two writes of the file, but for the final one.
	savePeriod = time.Second

	// A job keeps its allocation for finalTimeout rather than lose its pod's outcome. Once either the
	// file or the agent has that, the other gets secondCopyTimeout.
	finalTimeout      = 5 * time.Minute
	secondCopyTimeout = 3 * time.Second
)

// reporter holds the job's Report, and keeps the file and the agent up with it. No change waits for either.
type reporter struct {
	dir    spool.JobDir
	log    *slog.Logger
	report *latest[*spool.Report]
	// saved and sent are closed when the final Report is in the file, and with the agent.
	saved, sent chan struct{}
}

func firstReport(a allocation) *spool.Report {
	return &spool.Report{Revision: 1, JobID: a.JobID, Host: a.Host, StartedAt: a.StartedAt, Status: provider.Status{Phase: v1.PodPending, Settling: true}}
}

func newReporter(dir spool.JobDir, first *spool.Report, log *slog.Logger) *reporter {
	return &reporter{dir: dir, log: log, report: newLatest(first), saved: make(chan struct{}), sent: make(chan struct{})}
}

// change makes the next revision. It must replace slices, not modify them.
func (r *reporter) change(edit func(*spool.Report)) {
	r.report.update(func(old *spool.Report) *spool.Report {
		if old.Final {
			return old
		}
		next := *old
		next.Revision++
		edit(&next)
		return &next
	})
}

func (r *reporter) addEvent(event provider.Event) {
	message := event.Message
	if len(message) > maxEventMessage {
		message = strings.ToValidUTF8(message[:maxEventMessage], "") + "..."
	}
	added := spool.Event{Sequence: 1, Container: event.Container, Warning: event.Warning, Reason: event.Reason, Message: message}
	r.change(func(report *spool.Report) {
		kept := report.Events[max(len(report.Events)+1-maxEvents, 0):]
		if len(kept) > 0 {
			added.Sequence = kept[len(kept)-1].Sequence + 1
		}
		report.Events = slices.Concat(kept, []spool.Event{added})
	})
}

// save writes the file until it has the final Report.
func (r *reporter) save(ctx context.Context) {
	for failing := false; ctx.Err() == nil; {
		report, changed := r.report.watch()
		err := r.dir.WriteReport(report)
		// Once the folder has been removed, nobody waits for the file.
		if report.Final && (err == nil || errors.Is(err, fs.ErrNotExist)) {
			close(r.saved)
			return
		}
		if err != nil && !failing {
			r.log.Warn("cannot write the job's report; retrying", "error", err)
		}
		failing = err != nil
		r.report.await(ctx, savePeriod, func(next *spool.Report) bool { return next.Final && !report.Final })
		if !failing {
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

// copyTo writes a line of JSON for each Report, from which the batch step makes the final one if this process dies.
func (r *reporter) copyTo(ctx context.Context, batchStep io.Writer) {
	for lines := json.NewEncoder(batchStep); ; {
		report, changed := r.report.watch()
		if lines.Encode(report) != nil {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// send keeps an agent up to date until the link breaks. It reports whether the agent has the final Report.
func (r *reporter) send(ctx context.Context, agent *link.Agent) (final bool) {
	for {
		report, changed := r.report.watch()
		if err := agent.Report(ctx, report); err != nil {
			return false
		}
		if report.Final {
			close(r.sent)
			return true
		}
		if n := len(report.Events); n > 0 && report.Events[n-1].Sequence > report.Delivered {
			r.change(func(next *spool.Report) { next.Delivered = report.Events[n-1].Sequence })
		}
		select {
		case <-changed:
		case <-agent.Done():
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// awaitFinal returns once the final Report is as safe as is worth waiting for, and ends the link.
func (r *reporter) awaitFinal(uplink *uplink) {
	select {
	case <-r.sent:
		select {
		case <-r.saved:
		case <-time.After(secondCopyTimeout):
		}
	case <-r.saved:
		uplink.state.await(context.Background(), secondCopyTimeout, func(state linkState) bool { return state.away || state.finished })
	case <-time.After(finalTimeout):
		r.log.Error("the pod's outcome is lost, as neither the shared folder nor the agent takes it")
	}
	// This lets a client that follows a log get its end.
	if agent := uplink.state.get().agent; agent != nil {
		agent.Close()
	}
}
