package plugin

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const reasonNotStarted = "JobNotStarted"

// The Slurm plugin reports an exit for every state that it does not know: a node that boots, a
// job cancelled in the queue, a node that failed. A quick job looks the same, and the code of a
// failed init container comes out wrong, at times as 0. Only the job's log tells these apart.

// evidence is the state of the check of a job's exits against its log.
type evidence struct {
	// unverified is the latest report, if it has to be checked, and reportedAt its time.
	unverified *podReport
	reportedAt time.Time
	// claimedAt is the time of the first such report, and startedAt that of the first check that showed a start.
	claimedAt, startedAt time.Time
	// logRead says that the log has been read since /delete, which removes it, was last tried.
	logRead bool
}

// suspect returns a container whose reported exit has to be checked, or "". Of the known
// plugins, only Slurm's gives neither a reason for an exit nor the job's ID.
func (p *plugin) suspect(j *job, report podReport) string {
	if !p.dialect.mayBe(Slurm) {
		return ""
	}
	for _, c := range report.Containers {
		status, exit := j.Containers.main(c.Name), c.State.Terminated
		if status != nil && !hasEnded(*status) && exit != nil && exit.Reason == "" && (report.JobID == "" || neverStarted(*status, exit)) {
			return c.Name
		}
	}
	return ""
}

// neverStarted is true of a success that has an end but no start. A plugin that gives
// neither keeps no times, and is taken at its word.
func neverStarted(status v1.ContainerStatus, exit *exitReport) bool {
	return exit.isZero() && !hasRun(status) && !exit.StartedAt.plausible() && exit.FinishedAt.plausible()
}

// verify takes the unverified report as far as the job's log bears it out.
func (p *plugin) verify(life lifetime, j *job) {
	p.mu.Lock()
	if j.unverified == nil {
		p.mu.Unlock()
		return
	}
	report, reportedAt := *j.unverified, j.reportedAt
	request := logRequest{Namespace: j.Pod.Namespace, PodUID: j.uid, PodName: j.Pod.Name, ContainerName: p.suspect(j, report)}
	p.mu.Unlock()
	log, err := p.client.scriptLog(life.run, request)

	p.mu.Lock()
	defer p.mu.Unlock()
	overtaken := j.unverified == nil || !j.watched()
	j.unverified, j.logRead = nil, true
	p.queue.Add(j.uid)
	// Another plugin may have no logs to give.
	unread := errors.Is(err, errNotSent) || p.dialect == Slurm && err != nil && isPassing(err)
	if !overtaken && !unread && life.run.Err() == nil {
		p.take(j, p.weigh(j, report, reportedAt, log))
	}
}

// weigh returns what is believed of a report.
func (p *plugin) weigh(j *job, report podReport, reportedAt time.Time, log string) podReport {
	if j.startedAt.IsZero() && (hasOutput(log) || slices.ContainsFunc(j.Containers.Main, hasRun)) {
		j.startedAt = time.Now()
	}
	// The report may come from a cache, and be older than the start.
	current := !j.startedAt.IsZero() && reportedAt.Sub(j.startedAt) >= p.opts.settle/2
	steady := reportedAt.Sub(j.claimedAt) >= p.opts.settle

	script, fromSlurm := parseScript(log)
	// With --output among a job's flags, the log has only the container's part.
	fromSlurm = fromSlurm || p.dialect == Slurm && !strings.Contains(log, timeLine)
	report.InitContainers = slices.Concat(report.InitContainers, script.InitContainers)
	claims := report.Containers
	report.Containers = script.Containers
	for _, c := range claims {
		status, exit := j.Containers.main(c.Name), c.State.Terminated
		// The Slurm plugin gives no job ID, and a start of null.
		likeSlurm := fromSlurm || report.JobID == "" && exit != nil && exit.StartedAt.given()
		switch {
		case status == nil || exit == nil:
		case script.initFailed():
			c.State = stateReport{Waiting: &waitReport{Reason: reasonInitializing}}
		case !exit.isZero(), !fromSlurm && (current || !neverStarted(*status, exit)), !likeSlurm && steady:
		case current:
			c.State.Terminated = &exitReport{Message: "The job has ended, but its script did not see the container end"}
		default:
			if likeSlurm && j.startedAt.IsZero() && !j.stopping() {
				p.obstruct(j, newObstacle(reasonNotStarted, "The plugin reports the exit code 0 for a job that has no start time and no output, "+
					"as Slurm's does while a node boots. If the job was cancelled instead, the pod fails once Slurm stops listing it."))
			}
			continue
		}
		// Of two reports of one container the first counts, which is the script's.
		report.Containers = append(report.Containers, c)
	}
	return report
}

// hasOutput does not count the empty answers of plugins that wrap a log in JSON.
func hasOutput(log string) bool {
	return !slices.Contains([]string{"", `""`, "null"}, strings.TrimSpace(log))
}

// scriptLog returns what matters of a log, or nothing with an error.
func (c *client) scriptLog(ctx context.Context, request logRequest) (log string, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.opts.Timeout)
	defer cancel()
	err = c.readLog(ctx, request, func(whole io.Reader) (err error) {
		log, err = scriptLines(whole)
		return err
	})
	return log, err
}

// inferInit reports the init containers as done once another container has started, as a kubelet starts none before.
func inferInit(pod *v1.Pod, report podReport) podReport {
	started := slices.ContainsFunc(report.Containers, func(c containerReport) bool {
		return c.State.Running != nil || c.State.Terminated != nil && c.State.Terminated.Reason != provider.UnknownExit().Reason
	})
	for i := 0; started && i < len(pod.Spec.InitContainers); i++ {
		report.InitContainers = append(report.InitContainers, containerReport{
			Name: pod.Spec.InitContainers[i].Name, State: stateReport{Terminated: &exitReport{ExitCode: new(int32(0))}},
		})
	}
	return report
}
