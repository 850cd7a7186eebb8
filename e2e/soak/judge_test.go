package soak

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

type span struct{ from, to time.Time }

func (s span) overlaps(other span) bool { return !s.from.After(other.to) && !other.from.After(s.to) }

// past is when each fault was.
type past struct {
	faults [kinds][]span
	// logsOnDisk says that the pods' logs are on the disk that is filled.
	logsOnDisk bool
}

func (p past) count(k kind, during span) (count int) {
	for _, s := range p.faults[k] {
		if s.overlaps(during) {
			count++
		}
	}
	return count
}

func (p past) describe(during span) string {
	var text strings.Builder
	for k := range kinds {
		for _, s := range p.faults[k] {
			if s.overlaps(during) {
				fmt.Fprintf(&text, "%s: %s for %s\n", k, s.from.Format(time.StampMilli), s.to.Sub(s.from).Round(time.Millisecond))
			}
		}
	}
	return text.String()
}

// tally counts the checks made.
type tally struct {
	pods, runs, onlyOnce, outlivedAgent                         int
	trueExits, unknownExits, neverBegan                         int
	lines, strictPods, strictAcrossKill, excusedLogs, lossyLogs int
}

// trial holds one pod's story against the faults. It compares no durations, so a slow machine changes no verdict.
type trial struct {
	*podStory
	past  past
	tally *tally
	found []string
}

func judge(p *podStory, past past, tally *tally) (violations []string) {
	t := &trial{podStory: p, past: past, tally: tally}
	tally.pods++
	if len(p.runs) > 0 && past.count(killAgent, p.life()) > 0 {
		tally.outlivedAgent++
	}
	if p.last != nil && p.last.Status.Reason != "" {
		t.find("the node gave it up: %s", p.last.Status.Reason)
	}
	for container, runs := range p.runs {
		t.checkRuns(container, runs)
	}
	for _, e := range p.exits {
		t.checkExit(e)
	}
	t.checkLogs()
	return t.found
}

func (t *trial) find(format string, args ...any) {
	t.found = append(t.found, fmt.Sprintf(format, args...))
}

// life ends when the pod was last seen, or now if it could have run on after that.
func (p *podStory) life() span {
	switch {
	case p.last == nil:
		return span{to: time.Now()}
	case harness.Finished(p.last):
		return span{p.last.CreationTimestamp.Time, p.seen}
	default:
		return span{p.last.CreationTimestamp.Time, time.Now()}
	}
}

func (t *trial) checkRuns(container string, runs []run) {
	t.tally.runs += len(runs)
	policy := runs[0].policy
	if policy == v1.RestartPolicyNever {
		t.tally.onlyOnce++
		if len(runs) > 1 {
			t.find("%s ran %d times, though its restartPolicy is Never", container, len(runs))
		}
	}
	for i, r := range runs {
		switch {
		case r.starts > 1:
			t.find("run %d of %s began %d times at once", i, container, r.starts)
		case r.misconfigured:
			t.find("run %d of %s did not find its ConfigMap", i, container)
		case i == len(runs)-1:
		case !r.ended || r.code == stoppedCode:
			t.find("%s was restarted while run %d was going", container, i)
		case r.code == 0 && (container == initName || policy != v1.RestartPolicyAlways) && !t.mayBeUnknown(container, i):
			t.find("%s ran again after run %d had succeeded", container, i)
		}
	}
	if t.last == nil {
		return
	}
	if inits := t.runs[initName]; container == mainName && len(t.last.Spec.InitContainers) > 0 &&
		(len(inits) == 0 || !inits[len(inits)-1].ended || inits[len(inits)-1].code != 0) {
		t.find("main ran though init had not succeeded")
	}
	if restarts := int(harness.StatusOf(t.last, container).RestartCount); harness.Finished(t.last) && restarts < len(runs)-1 {
		t.find("%s ran %d times, but its restart count is %d", container, len(runs), restarts)
	}
}

// mayBeUnknown reports whether a keeper's death could have hidden the end of a run.
func (t *trial) mayBeUnknown(container string, number int) bool {
	if t.past.count(killKeeper, t.life()) == 0 {
		return false
	}
	return t.lostStarts(container, forever) > 0 || !slices.ContainsFunc(t.exits, func(e exit) bool {
		return e.container == container && e.attempt() == number && e.Reason != reasonUnknown
	})
}

const (
	reasonUnknown    = "ContainerStatusUnknown"
	reasonStartError = "StartError"
	sigkillCode      = 137
	sigtermCode      = 143
)

// attempt is the restart count that the container had, which its ID ends with, or else 0.
func (e exit) attempt() int {
	number, _ := strconv.Atoi(e.ContainerID[strings.LastIndex(e.ContainerID, "_")+1:])
	return number
}

// lostStarts is the most attempts before this one that may have ended before the script began.
func (t *trial) lostStarts(container string, attempt int) (lost int) {
	if t.last == nil || t.past.count(killKeeper, t.life())+t.past.count(fillDisk, t.life()) == 0 {
		return 0
	}
	for earlier := range min(attempt, int(harness.StatusOf(t.last, container).RestartCount)) {
		if !slices.ContainsFunc(t.exits, func(e exit) bool {
			return e.container == container && e.attempt() == earlier && e.Reason != reasonUnknown && e.Reason != reasonStartError
		}) {
			lost++
		}
	}
	return lost
}

func (t *trial) checkExit(e exit) {
	runs, attempt := t.runs[e.container], e.attempt()
	// The run that this attempt made, if any, is one of these.
	first := attempt - t.lostStarts(e.container, attempt)
	candidates := runs[min(first, len(runs)):min(attempt+1, len(runs))]
	mayNotHaveBegun, deleted := attempt >= len(runs), !e.deadline.IsZero()
	during := span{t.life().from, e.seen}
	if !e.StartedAt.IsZero() {
		during.from = e.StartedAt.Time
	}
	keeperDied := t.past.count(killKeeper, during) > 0

	var honest bool
	count := &t.tally.trueExits
	switch {
	case e.Reason == reasonUnknown && e.ContainerID == "":
		honest, count = deleted && len(runs) == 0, &t.tally.neverBegan
	case e.Reason == reasonUnknown:
		honest, count = keeperDied, &t.tally.unknownExits
	case e.Reason == reasonStartError:
		restarts := int(harness.StatusOf(t.last, e.container).RestartCount)
		honest = (keeperDied || t.past.count(fillDisk, during) > 0) && (len(runs) <= restarts || !harness.Finished(t.last))
		count = &t.tally.neverBegan
	case e.ExitCode == sigtermCode:
		honest, count = deleted && mayNotHaveBegun, &t.tally.neverBegan
	case e.ExitCode == sigkillCode:
		honest = deleted && !e.FinishedAt.Time.Before(e.deadline)
	case e.ExitCode == stoppedCode && !deleted:
		t.find("%s was stopped, though nobody had deleted the pod", e.container)
		return
	default:
		honest = slices.ContainsFunc(candidates, func(r run) bool { return r.ended && r.code == int(e.ExitCode) })
	}
	if honest {
		*count++
	} else {
		t.find("nothing explains that attempt %d of %s ended with %s %d (%s)", attempt, e.container, e.Reason, e.ExitCode, e.Message)
	}
}

func (t *trial) checkLogs() {
	strict, acrossKill := false, false
	for _, sample := range t.logs {
		lines, gaps, err := sample.read(t.runs[sample.container])
		t.tally.lines += lines
		// Each death of a keeper can cost what it had read, and what a container that ended meanwhile wrote.
		allowed := 2 * t.past.count(killKeeper, sample.during)
		if t.past.count(fillDisk, sample.during) > 0 && t.past.logsOnDisk {
			allowed = forever
		}
		switch {
		case err != nil:
			t.find("the log of %s %v", sample.container, err)
		case lines == 0 && t.lostStarts(sample.container, forever)+t.startErrors(sample.container) > 0:
		case len(gaps) > allowed:
			t.find("the log of %s lacks lines %s", sample.container, strings.Join(gaps, ", "))
		case allowed > 0:
			t.tally.excusedLogs++
			t.tally.lossyLogs += min(len(gaps), 1)
		case lines > 0:
			strict, acrossKill = true, acrossKill || t.past.count(killAgent, sample.during) > 0
		}
	}
	if strict {
		t.tally.strictPods++
	}
	if acrossKill {
		t.tally.strictAcrossKill++
	}
}

func (t *trial) startErrors(container string) int {
	return len(slices.DeleteFunc(slices.Clone(t.exits), func(e exit) bool { return e.container != container || e.Reason != reasonStartError }))
}

// read returns the stretches of lines that are missing. No fault excuses what is an error.
func (s logSample) read(runs []run) (lines int, gaps []string, err error) {
	number, last := -1, 0
	for line := range strings.Lines(s.text) {
		var of, next int
		if _, err := fmt.Sscanf(line, "%d %d\n", &of, &next); err != nil || of >= len(runs) || number >= 0 && of != number {
			return lines, nil, fmt.Errorf("has the foreign line %q", line)
		}
		if next <= last {
			return lines, nil, fmt.Errorf("has line %d after line %d", next, last)
		}
		if next > last+1 {
			gaps = append(gaps, fmt.Sprintf("%d-%d", last+1, next-1))
		}
		number, last, lines = of, next, lines+1
	}
	switch {
	case !s.whole:
	case number < 0:
		gaps = append(gaps, "1 to the end")
	case runs[number].ended && last < runs[number].lines:
		gaps = append(gaps, fmt.Sprintf("%d-%d", last+1, runs[number].lines))
	}
	if s.final && number >= 0 && number != len(runs)-1 {
		return lines, nil, fmt.Errorf("is that of run %d, and not of the last", number)
	}
	return lines, gaps, nil
}
