package plugin

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
)

const reasonNotStarted = "JobNotStarted"

// The Slurm plugin reports an exit for every state that it does not know: a node that boots, a
// job cancelled in the queue, a node that failed. A quick job looks the same, and the code of a
// failed init container comes out wrong, at times as 0. Only the job's log tells these apart.

// exitCheck is the state of the check of a job's exits against its log.
type exitCheck struct {
	// report is the latest report, if it has yet to be checked, and reportedAt its time.
	report     *podReport
	reportedAt time.Time
	// firstReportedAt is the time of the first such report, and startedAt that of the first check that showed a start.
	firstReportedAt, startedAt time.Time
	// logRead says that the log has been read since /delete, which removes it, was last tried.
	logRead bool
}

// handleReport applies a report of a job that the plugin has, or queues it for verifyExits.
func (p *plugin) handleReport(j *podJob, report podReport) {
	if j.state == stateUnconfirmed {
		p.markSubmitted(j, string(report.JobID))
		p.queue.Add(j.uid)
	}
	if p.suspectExit(j, report) != "" {
		j.exitCheck.report = &report
		j.exitCheck.reportedAt = time.Now()
		j.exitCheck.firstReportedAt = cmp.Or(j.exitCheck.firstReportedAt, j.exitCheck.reportedAt)
		p.queue.Add(j.uid)
		return
	}
	j.exitCheck = exitCheck{}
	p.clearWaitingReason(j, reasonNotStarted)
	if p.backend.dialect == Kubernetes {
		report = inferInit(j.outline, report)
	}
	p.applyReport(j, report)
}

// applyReport updates the job's containers from a report that is believed.
func (p *plugin) applyReport(j *podJob, report podReport) {
	before := j.containers.clone()
	j.containers.update(j.uid, report, j.textLimit, now())
	if j.containers.done() {
		p.transition(j, onEnded)
	} else if !equality.Semantic.DeepEqual(before, j.containers) {
		p.host.Observer.PodChanged(j.uid)
	}
}

// suspectExit returns a container whose reported exit has to be checked, or "". Of the known
// plugins, only Slurm's gives neither a reason for an exit nor the job's ID.
func (p *plugin) suspectExit(j *podJob, report podReport) string {
	if !p.backend.dialect.mayBe(Slurm) {
		return ""
	}
	for _, c := range report.Containers {
		status, exit := j.containers.main(c.Name), c.State.Terminated
		if status != nil && !hasEnded(*status) && exit != nil && exit.Reason == "" && (report.JobID == "" || neverStarted(*status, exit)) {
			return c.Name
		}
	}
	return ""
}

// neverStarted is true of a success that has an end but no start. A plugin that gives
// neither keeps no times, and is believed.
func neverStarted(status v1.ContainerStatus, exit *exitReport) bool {
	return exit.isZero() && !hasRun(status) && !exit.StartedAt.plausible() && exit.FinishedAt.plausible()
}

// verifyExits applies the queued report as far as the job's log bears it out.
func (p *plugin) verifyExits(ctx workerContext, j *podJob) {
	report, reportedAt := *j.exitCheck.report, j.exitCheck.reportedAt
	request := logRequest{Namespace: j.outline.Namespace, PodUID: j.uid, PodName: j.outline.Name, ContainerName: p.suspectExit(j, report)}
	var log string
	var err error
	p.unlocked(func() { log, err = p.client.scriptLog(ctx.run, request) })

	outdated := j.exitCheck.report == nil || !j.state.polled()
	j.exitCheck.report = nil
	j.exitCheck.logRead = true
	p.queue.Add(j.uid)
	// Another plugin may have no logs to give.
	unread := errors.Is(err, errNotSent) || p.backend.dialect == Slurm && err != nil && isTransient(err)
	if !outdated && !unread && ctx.run.Err() == nil {
		p.applyReport(j, p.verifiedReport(j, report, reportedAt, log))
	}
}

// verifiedReport returns the part of a report that is believed.
func (p *plugin) verifiedReport(j *podJob, report podReport, reportedAt time.Time, log string) podReport {
	if j.exitCheck.startedAt.IsZero() && (hasOutput(log) || slices.ContainsFunc(j.containers.Main, hasRun)) {
		j.exitCheck.startedAt = time.Now()
	}
	// The report may come from a cache, and be older than the start.
	current := !j.exitCheck.startedAt.IsZero() && reportedAt.Sub(j.exitCheck.startedAt) >= p.settings.settle/2
	steady := reportedAt.Sub(j.exitCheck.firstReportedAt) >= p.settings.settle

	script, fromSlurm := parseScript(log)
	// With --output among a job's flags, the log has only the container's part.
	fromSlurm = fromSlurm || p.backend.dialect == Slurm && !strings.Contains(log, timeLine)
	report.InitContainers = slices.Concat(report.InitContainers, script.InitContainers)
	claims := report.Containers
	report.Containers = script.Containers
	for _, c := range claims {
		status, exit := j.containers.main(c.Name), c.State.Terminated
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
			if likeSlurm && j.exitCheck.startedAt.IsZero() && !j.stopping() {
				p.setWaitingReason(j, reasonNotStarted, "The plugin reports the exit code 0 for a job that has no start time and no output, "+
					"as Slurm's does while a node boots. If the job was cancelled instead, the pod fails once Slurm stops listing it.")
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
	ctx, cancel := context.WithTimeout(ctx, c.settings.Timeout)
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

// purgedReport ends each container with no exit code, which the job's log may yet supply.
func purgedReport(j *podJob) (report podReport) {
	exit := &exitReport{Message: "Slurm no longer lists the job, which left no exit code: it was cancelled, or its node failed"}
	for _, c := range j.containers.Main {
		report.Containers = append(report.Containers, containerReport{Name: c.Name, State: stateReport{Terminated: exit}})
	}
	return report
}
