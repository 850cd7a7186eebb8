package soak

import (
	"fmt"
	"slices"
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

func (p past) count(during span, of ...kind) (count int) {
	for _, k := range of {
		for _, s := range p.faults[k] {
			if s.overlaps(during) {
				count++
			}
		}
	}
	return count
}

// keeperDeaths leaves out its orderly restarts.
func (p past) keeperDeaths(during span) int { return p.count(during, killKeeper, cutPower) }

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
	healthyPods, trueSessions, cutSessions                      int
	pods, runs, cutRuns, onlyOnce, outlivedAgent                int
	offlineRuns, trueExits, unknownExits, neverBegan            int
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
	// The versions of a static pod share its mirror pod's name, so each keeps its books under another.
	if p.last != nil && p.last.Annotations[v1.MirrorPodAnnotationKey] != "" {
		return nil
	}
	t := &trial{podStory: p, past: past, tally: tally}
	tally.pods++
	if len(p.runs) > 0 && past.count(p.life(), killAgent) > 0 {
		tally.outlivedAgent++
	}
	if p.last != nil && p.last.Status.Reason != "" {
		t.find("the node gave it up: %s", p.last.Status.Reason)
	}
	for container, runs := range p.runs {
		t.checkRuns(container, runs)
		t.checkOfflineRuns(container, runs)
	}
	for _, e := range p.exits {
		t.checkExit(e)
	}
	t.checkLogs()
	t.checkReadiness()
	for _, s := range p.sessions {
		t.checkSession(s)
	}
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
	// A power cut can leave a book empty.
	policy := slices.MaxFunc(runs, func(a, b run) int { return a.starts - b.starts }).policy
	if policy == v1.RestartPolicyNever {
		t.tally.onlyOnce++
		if len(runs) > 1 {
			t.find("%s ran %d times, though its restartPolicy is Never", container, len(runs))
		}
	}
	for i, r := range runs {
		cutShort := r.powerCut && !r.ended
		if cutShort {
			t.tally.cutRuns++
		}
		switch {
		case r.starts > 1:
			t.find("run %d of %s began %d times at once", i, container, r.starts)
		case r.misconfigured:
			t.find("run %d of %s did not find its ConfigMap", i, container)
		case i == len(runs)-1 || cutShort:
		case !r.ended || r.code == stoppedCode:
			t.find("%s was restarted while run %d was going", container, i)
		case container == initName && r.powerCut: // A new sandbox is initialised anew.
		case r.code == 0 && (container == initName || policy != v1.RestartPolicyAlways) && !t.mayBeUnknown(container, i):
			t.find("%s ran again after run %d had succeeded", container, i)
		}
	}
	if t.last == nil {
		return
	}
	if container == mainName && len(t.last.Spec.InitContainers) > 0 && !initialised(t.runs[initName]) {
		t.find("main ran though init had not succeeded")
	}
	if restarts := int(harness.StatusOf(t.last, container).RestartCount); harness.Finished(t.last) && restarts < len(runs)-1 {
		t.find("%s ran %d times, but its restart count is %d", container, len(runs), restarts)
	}
}

// checkOfflineRuns finds the runs that began with no API server, and should have waited for it or never begun.
func (t *trial) checkOfflineRuns(container string, runs []run) {
	for i, r := range runs {
		if !r.offline {
			continue
		}
		t.tally.offlineRuns++
		switch {
		case t.last != nil && !slices.Contains(t.last.Spec.Tolerations, stayWhileUnreachable()):
			t.find("run %d of %s began offline, though the pod does not tolerate that", i, container)
		case !t.finished.IsZero() && t.past.count(span{t.life().from, t.finished}, bootOffline) == 0:
			t.find("run %d of %s began offline, though the pod had finished", i, container)
		// A full disk can keep the node from noting that a pod is terminating.
		case slices.ContainsFunc(runs[:i], func(r run) bool { return r.signalled }) && t.past.count(t.life(), fillDisk) == 0:
			t.find("run %d of %s began offline, though the pod was terminating", i, container)
		}
	}
}

// initialised reports whether an init container's last run in any one sandbox succeeded.
func initialised(runs []run) bool {
	for i, r := range runs {
		if r.ended && r.code == 0 && (r.powerCut || i == len(runs)-1) {
			return true
		}
	}
	return false
}

// mayBeUnknown reports whether a keeper's death could have hidden the end of a run.
func (t *trial) mayBeUnknown(container string, number int) bool {
	if t.past.keeperDeaths(t.life()) == 0 {
		return false
	}
	return t.lostStarts(container, forever) > 0 || !slices.ContainsFunc(t.exits, func(e exit) bool {
		return e.container == container && e.attempt == number && e.Reason != reasonUnknown
	})
}

const (
	reasonUnknown    = "ContainerStatusUnknown"
	reasonStartError = "StartError"
	sigkillCode      = 137
	sigtermCode      = 143
)

// lostStarts is the most attempts before this one that may have ended before the script began.
func (t *trial) lostStarts(container string, attempt int) (lost int) {
	if t.last == nil || t.past.keeperDeaths(t.life())+t.past.count(t.life(), fillDisk) == 0 {
		return 0
	}
	for earlier := range min(attempt, int(harness.StatusOf(t.last, container).RestartCount)) {
		if !slices.ContainsFunc(t.exits, func(e exit) bool {
			return e.container == container && e.attempt == earlier && e.Reason != reasonUnknown && e.Reason != reasonStartError
		}) {
			lost++
		}
	}
	return lost
}

func (t *trial) checkExit(e exit) {
	runs, attempt := t.runs[e.container], e.attempt
	// The run that this attempt made, if any, is one of these.
	first := attempt - t.lostStarts(e.container, attempt)
	candidates := runs[min(first, len(runs)):min(attempt+1, len(runs))]
	mayNotHaveBegun, deleted := attempt >= len(runs), !e.deadline.IsZero()
	during := span{t.life().from, e.seen}
	if !e.StartedAt.IsZero() {
		during.from = e.StartedAt.Time
	}
	keeperDied := t.past.keeperDeaths(during) > 0

	var honest bool
	count := &t.tally.trueExits
	switch {
	case e.Reason == reasonUnknown && e.ContainerID == "":
		honest, count = deleted && len(runs) == 0, &t.tally.neverBegan
	case e.Reason == reasonUnknown:
		honest, count = keeperDied, &t.tally.unknownExits
	case e.Reason == reasonStartError:
		restarts := int(harness.StatusOf(t.last, e.container).RestartCount)
		honest = (keeperDied || t.past.count(during, fillDisk) > 0) && (len(runs) <= restarts || !harness.Finished(t.last))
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
		lines, gaps, lacksEnd, err := sample.read(t.runs[sample.container])
		t.tally.lines += lines
		// Each death of a keeper can cost what it had read, and what a container that ended meanwhile wrote.
		allowed := 2 * t.past.keeperDeaths(sample.during)
		// An orderly restart can cost only the latter.
		if lacksEnd && t.past.count(sample.during, restartKeeper) > 0 {
			allowed++
		}
		if t.past.count(sample.during, fillDisk) > 0 && t.past.logsOnDisk {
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
			strict, acrossKill = true, acrossKill || t.past.count(sample.during, killAgent) > 0
		}
	}
	if strict {
		t.tally.strictPods++
	}
	if acrossKill {
		t.tally.strictAcrossKill++
	}
}

func (t *trial) checkReadiness() {
	if t.last == nil || t.last.Labels[healthyLabel] == "" {
		return
	}
	t.tally.healthyPods++
	for _, at := range t.lapses {
		t.find("it was made unready at %s, though its probes cannot fail", at.Format(time.StampMilli))
	}
}

func (t *trial) checkSession(s session) {
	switch {
	case s.got == s.want:
		t.tally.trueSessions++
	// A client cannot always tell a broken connection from a command's success.
	case t.past.count(s.during, killAgent, cutPower, restartAPIServer) > 0 && s.got.isStartOf(s.want):
		t.tally.cutSessions++
	default:
		t.find("an exec at %s gave %+v, and not %+v", s.during.from.Format(time.StampMilli), s.got, s.want)
	}
}

func (t *trial) startErrors(container string) int {
	return len(slices.DeleteFunc(slices.Clone(t.exits), func(e exit) bool { return e.container != container || e.Reason != reasonStartError }))
}

// read returns the stretches of lines that are missing. No fault excuses what is an error.
func (s logSample) read(runs []run) (lines int, gaps []string, lacksEnd bool, err error) {
	number, last := -1, 0
	for line := range strings.Lines(s.text) {
		var of, next int
		if _, err := fmt.Sscanf(line, "%d %d\n", &of, &next); err != nil || of >= len(runs) || number >= 0 && of != number {
			return lines, nil, false, fmt.Errorf("has the foreign line %q", line)
		}
		if next <= last {
			return lines, nil, false, fmt.Errorf("has line %d after line %d", next, last)
		}
		if next > last+1 {
			gaps = append(gaps, fmt.Sprintf("%d-%d", last+1, next-1))
		}
		number, last, lines = of, next, lines+1
	}
	within := len(gaps)
	switch {
	case !s.whole:
	case number < 0:
		gaps = append(gaps, "1 to the end")
	case runs[number].ended && last < runs[number].lines:
		gaps = append(gaps, fmt.Sprintf("%d-%d", last+1, runs[number].lines))
	}
	if s.final && number >= 0 && number != len(runs)-1 {
		return lines, nil, false, fmt.Errorf("is that of run %d, and not of the last", number)
	}
	return lines, gaps, len(gaps) > within, nil
}
