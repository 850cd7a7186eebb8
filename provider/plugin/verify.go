package plugin

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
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

// verifyExits applies the queued report as far as the job's log confirms it.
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

// scriptLog returns the lines of a job's log that scriptLines keeps.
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

// scriptPattern matches what the Slurm plugin's job script prints, ahead of a container's log, as it
// starts a container or sees one end. The groups are the time, the action, the container and its exit code.
const scriptPattern = `^(\S+) (Running init container|Running in background|InitContainer|Container) ([a-z0-9-]+)` +
	`(?:\.\.\.| pid \d+\.\.\.|(?: failed| pid \d+ ended) with status (\d{1,3})\.?)$`

const (
	scriptEnd = " End of script, highest exit code "
	// maxScriptLine keeps the pattern away from a job's long lines, on which it is slow.
	maxScriptLine = 256
	// timeLine begins what the script adds to a container's own log once that has ended.
	timeLine = "real\t"
)

// scriptLines keeps a log's first line of text, and the script's. Probes
// and a pre-exec command can put any amount of output between them.
func scriptLines(log io.Reader) (string, error) {
	scriptLine := regexp.MustCompile(scriptPattern)
	var kept strings.Builder
	for lines := bufio.NewReader(log); ; {
		line, err := lines.ReadSlice('\n')
		line = bytes.TrimSpace(line)
		if len(line) > 0 && kept.Len() == 0 || len(line) <= maxScriptLine && scriptLine.Match(line) || bytes.HasPrefix(line, []byte(timeLine)) {
			kept.WriteString(string(line) + "\n")
		}
		switch {
		case errors.Is(err, io.EOF), bytes.Contains(line, []byte(scriptEnd)), kept.Len() > maxReply:
			return kept.String(), nil
		case err != nil && !errors.Is(err, bufio.ErrBufferFull):
			return "", err
		}
	}
}

// parseScript returns the exits that the Slurm plugin's script has logged, and whether the log is such a script's.
func parseScript(log string) (script podReport, ok bool) {
	scriptLine := regexp.MustCompile(scriptPattern)
	started := map[string]timestamp{}
	exit := func(name string, code int32, at timestamp) containerReport {
		return containerReport{Name: name, State: stateReport{Terminated: &exitReport{ExitCode: &code, StartedAt: started[name], FinishedAt: at}}}
	}
	var init string
	for line := range strings.Lines(log) {
		match := scriptLine.FindStringSubmatch(strings.TrimSpace(line))
		if match == nil {
			continue
		}
		parsed, err := time.Parse(time.RFC3339, match[1])
		if err != nil {
			continue
		}
		at, action, name := timestamp(parsed), match[2], match[3]
		code, err := strconv.ParseInt(match[4], 10, 32)
		switch ended := err == nil; {
		case ended && action == "InitContainer":
			script.InitContainers = append(script.InitContainers, exit(name, int32(code), at))
			return script, true
		case ended:
			script.Containers = append(script.Containers, exit(name, int32(code), at))
		default:
			// The script goes on only after an init container has succeeded.
			if init != "" {
				script.InitContainers = append(script.InitContainers, exit(init, 0, at))
			}
			started[name] = at
			init, ok = "", true
			if action == "Running init container" {
				init = name
			}
		}
	}
	return script, ok
}

func (r podReport) initFailed() bool {
	return slices.ContainsFunc(r.InitContainers, func(c containerReport) bool {
		return c.State.Terminated != nil && !c.State.Terminated.isZero()
	})
}
