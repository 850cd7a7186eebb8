package slurm

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const storyDir spool.JobDir = "/shared/node/jobs/uid"

// story tells a pod's facts what has happened, on a clock of its own and at the default poll period.
type story struct {
	facts
	now      time.Time
	revision int64
}

// newStory begins with job 7 in the queue.
func newStory() *story {
	s := &story{now: time.Unix(1e9, 0)}
	s.pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "pod"}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}}
	s.folder = folderFacts{readAt: s.now, written: 1}
	s.noteJob("7", s.now)
	return s
}

func (s *story) moment() *moment { return &moment{timing: newTiming(30 * time.Second), now: s.now} }

func (s *story) wait(d time.Duration) *story {
	s.now = s.now.Add(d)
	return s
}

func (s *story) poll(jobs ...batch.Job) *story {
	s.wait(time.Second).noteQueue(jobs, s.now, s.now)
	return s
}

// read is a read of the folder that finds no new Report.
func (s *story) read(output batch.State) *story {
	s.wait(time.Second)
	s.folder.readAt, s.folder.outputState = s.now, output
	return s
}

func (s *story) sacct(jobs ...batch.Job) *story {
	s.notePast(jobs, storyDir)
	return s
}

func (s *story) tell(report spool.Report, phase v1.PodPhase, state v1.ContainerState) *story {
	s.revision++
	report.Revision, report.JobID, report.Host = s.revision, "7", "compute"
	main := v1.ContainerStatus{Name: "main", ContainerID: "id", State: state, Ready: state.Running != nil}
	report.Status = provider.Status{Phase: phase, Containers: []v1.ContainerStatus{main}}
	s.wait(time.Second).noteReport(&report, s.now)
	return s
}

func (s *story) runs() *story {
	return s.tell(spool.Report{}, v1.PodRunning, v1.ContainerState{Running: &v1.ContainerStateRunning{}})
}

func (s *story) ends(cause spool.Cause, code int32) *story {
	phase := v1.PodFailed
	if code == 0 {
		phase = v1.PodSucceeded
	}
	return s.tell(spool.Report{Final: true, Stopping: cause}, phase, v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: code}})
}

func (s *story) with(change func(*story)) *story {
	change(s)
	return s
}

func (s *story) stop() *story {
	s.stopBy = s.now.Add(30 * time.Second)
	return s
}

func (s *story) linked() *story {
	s.link.up = true
	return s
}

// shown sums up the pod's status.
func (s *story) shown() string {
	if s.isOver(s.moment()) {
		s.outcome = new(s.finalStatus(s.moment().timing))
	}
	status := s.status(s.moment(), func(string) *v1.ContainerStateWaiting { return nil })
	words := []string{string(status.Phase), status.Reason}
	for _, c := range status.Containers {
		switch {
		case c.State.Waiting != nil:
			words = append(words, c.State.Waiting.Reason, c.State.Waiting.Message)
		case c.State.Terminated != nil:
			words = append(words, c.State.Terminated.Reason, fmt.Sprint(c.State.Terminated.ExitCode))
		case c.Ready:
			words = append(words, "ready")
		}
	}
	if status.Disrupted {
		words = append(words, "disrupted")
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}

func inQueue(id string, state batch.State) batch.Job {
	queued := batch.Job{ID: id, WorkDir: string(storyDir), State: state, Node: "compute"}
	if state.Pending() {
		queued.Node, queued.Reason = "", "Resources"
	}
	return queued
}

func TestStatusFollowsTheFacts(t *testing.T) {
	const late = time.Minute
	own := func(state batch.State) batch.Job { return inQueue("7", state) }
	running := func() *story { return newStory().poll(own(batch.Running)).runs() }
	barred := func() *story { return newStory().stop().with(func(s *story) { s.noteClaimant(noJob, s.now) }) }
	adopted := func() *story {
		s := running()
		s.hasRun, s.pod.Status = true, v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: s.report.Status.Containers}
		return s.tell(spool.Report{}, v1.PodRunning, v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}})
	}
	unstarted := batch.Job{ID: "7", State: batch.Cancelled}
	reused := batch.Job{ID: "7", WorkDir: "/home/user", State: batch.Timeout}
	for name, c := range map[string]struct {
		story *story
		want  string
	}{
		"queued":                 {newStory().poll(own(batch.Pending)), "Pending Queued Slurm job 7 is pending: Resources"},
		"cancelled in the queue": {newStory().poll(unstarted).read(""), "Failed Cancelled"},
		"failed prolog":          {newStory().poll(own(batch.Cancelled)).wait(late).read(""), "Failed LaunchFailed disrupted"},
		"cancelled as it starts": {newStory().poll(own(batch.Cancelled)).wait(late).read(batch.Cancelled), "Failed Cancelled"},
		"a queue older than the job": {
			newStory().with(func(s *story) { s.noteQueue(nil, s.now.Add(-time.Second), s.now) }).sacct().wait(late).read(""),
			"Pending ContainerCreating",
		},
		"ends by itself":          {running().ends("", 3), "Failed 3"},
		"ends before the limit":   {running().ends("", 0).poll(own(batch.Timeout)).read(""), "Succeeded 0"},
		"stops ahead of its time": {running().ends(spool.CauseTimeLimit, 0), "Failed TimeLimitExceeded 0"},
		"stopped":                 {running().stop().ends(spool.CauseStop, 0), "Succeeded 0"},

		"signalled, cause unknown": {running().ends(spool.CauseSignal, 0).poll(own(batch.Completing)).wait(time.Hour).read(""), "Running 0"},
		"preempted":                {running().ends(spool.CauseSignal, 0).poll(own(batch.Preempted)).read(""), "Failed Preempted 0 disrupted"},
		"preempted, by sacct":      {running().ends(spool.CauseSignal, 4).poll().sacct(own(batch.Preempted)).read(""), "Failed Preempted 4 disrupted"},
		"sacct has another job":    {running().ends(spool.CauseSignal, 4).poll().sacct(reused).read(batch.Cancelled), "Failed Cancelled 4"},
		"out of memory":            {running().ends("", 137).poll(own(batch.OutOfMemory)).read(""), "Failed OOMKilled OOMKilled 137"},
		"killed, Slurm away":       {running().ends("", 137).wait(late), "Failed 137"},
		"requeued":                 {running().ends(spool.CauseSignal, 5).poll(own(batch.Pending)).read(""), "Failed Requeued 5 disrupted"},
		"node failure":             {running().poll(own(batch.NodeFail)).read(""), "Failed NodeFailure ContainerStatusUnknown 137 disrupted"},
		"node failure, job alive":  {running().linked().poll(own(batch.NodeFail)).wait(time.Hour).read(""), "Running"},

		"last Report is late":    {running().poll(own(batch.Completed)).read(""), "Running"},
		"last Report has come":   {running().poll(own(batch.Completed)).read("").wait(late/2).ends("", 0), "Succeeded 0"},
		"last Report never came": {running().poll().sacct().wait(late).read(""), "Failed JobLost ContainerStatusUnknown 137 disrupted"},
		"missing from one queue": {running().linked().poll().poll(own(batch.Running)), "Running ready"},

		"adopted, folder lags":    {adopted().read(""), "Running ready"},
		"adopted, folder is true": {adopted().wait(late).read(""), "Running CrashLoopBackOff"},

		"suspended":          {running().linked().poll(own(batch.Suspended)), "Running JobSuspended"},
		"no link, briefly":   {running().wait(late), "Running ready"},
		"no link, for long":  {running().wait(3 * late), "Running JobUnreachable"},
		"no link, and known": {running().with(func(s *story) { s.pod.Status.Reason = reasonNoLink }), "Running JobUnreachable"},
		"controller away":    {running().linked().with(func(s *story) { s.queue.away = true }).wait(time.Hour).read(""), "Running ready"},

		"stopping, job may start": {newStory().poll(own(batch.Pending)).stop().wait(time.Hour), "Pending Queued Slurm job 7 is pending: Resources"},
		"stopping, not cancelled": {barred().poll(own(batch.Pending)), "Pending Queued Slurm job 7 is pending: Resources"},
		"stopping, cancelled":     {barred().with(func(s *story) { s.queue.cancelled = true }), "Failed"},
		"stopping, Slurm away":    {barred().with(func(s *story) { s.queue.away = true }), "Failed"},
		"stopping, folder hangs":  {running().stop().poll(own(batch.Cancelled)).wait(2 * late), "Failed Cancelled ContainerStatusUnknown 137"},
	} {
		if got := c.story.shown(); got != c.want {
			t.Errorf("%s: the pod shows %q, want %q", name, got, c.want)
		}
	}
}

func TestOrders(t *testing.T) {
	pending, running := inQueue("7", batch.Pending), inQueue("7", batch.Running)
	for name, c := range map[string]struct {
		story *story
		want  orders
	}{
		"running":                      {newStory().runs().poll(running), orders{}},
		"surplus, waiting":             {newStory().poll(pending, inQueue("8", batch.Pending)), orders{dequeue: []string{"8"}}},
		"surplus, which may claim":     {newStory().poll(pending, inQueue("8", batch.Running)), orders{}},
		"surplus, which came too late": {newStory().runs().poll(running, inQueue("8", batch.Running)), orders{cancel: []string{"8"}}},
		"surplus, which has claimed": {
			newStory().with(func(s *story) { s.noteClaimant("8", s.now) }).poll(pending, inQueue("8", batch.Running)),
			orders{cancel: []string{"7"}},
		},
		"stopping, queued":    {newStory().stop().poll(pending), orders{dequeue: []string{"7"}}},
		"stopping, linked":    {newStory().runs().linked().stop().poll(running), orders{}},
		"stopping, no link":   {newStory().runs().stop().poll(running), orders{signal: "7"}},
		"stopping, overdue":   {newStory().runs().linked().stop().wait(time.Minute).poll(running), orders{cancel: []string{"7"}}},
		"stopping, forgotten": {newStory().runs().stop().wait(time.Minute).poll(), orders{}},
		"cleaning up":         {newStory().ends("", 0).poll(running), orders{}},
		"stuck cleaning up":   {newStory().ends("", 0).wait(time.Minute).poll(running), orders{cancel: []string{"7"}}},
		"requeued":            {newStory().runs().poll(pending), orders{cancel: []string{"7"}}},
	} {
		if got := c.story.orders(c.story.moment(), true); fmt.Sprint(got) != fmt.Sprint(c.want) {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

// Whatever the order in which a lost submission shows in the queue, in the folder and on the link,
// the pod is not submitted again, and a healthy job is neither cancelled nor taken for ended.
func TestLostSubmissionIsFound(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newStory()
		s.submission = submissionFacts{}
		s.noteJournal(provider.Submission{Stage: provider.Submitting}, s.now)
		arrives := s.now.Add(time.Duration(random.IntN(300)) * time.Second)
		starts := arrives.Add(time.Duration(random.IntN(120)) * time.Second)
		queueAt := func(at time.Time) []batch.Job {
			switch {
			case at.Before(arrives):
				return nil
			case at.Before(starts):
				return []batch.Job{inQueue("7", batch.Pending)}
			}
			return []batch.Job{inQueue("7", batch.Running)}
		}
		for range 120 {
			s.wait(time.Duration(random.IntN(10)) * time.Second)
			switch random.IntN(3) {
			case 0:
				// A slow squeue answers with what was true when it began.
				began := slices.MaxFunc([]time.Time{s.queue.readAt, s.now.Add(-time.Duration(random.IntN(30)) * time.Second)}, time.Time.Compare)
				s.noteQueue(queueAt(began), began, s.now)
			case 1:
				s.read("")
			case 2:
				if s.now.After(starts) {
					s.runs()
				}
			}
			m := s.moment()
			if s.searchFailed(m) || s.state() == stateEnding || s.orders(m, false).any() || cmp.Or(s.submission.jobID, "7") != "7" {
				t.Fatalf("seed %d: state %s, orders %+v, facts %+v", seed, s.state(), s.orders(m, false), s.facts)
			}
		}
	}
}

func TestPollsAreOnlyForWhatNeedsThem(t *testing.T) {
	pending, running := inQueue("7", batch.Pending), inQueue("7", batch.Running)
	unsure := func() *story {
		return newStory().with(func(s *story) { s.submission = submissionFacts{uncertain: true, at: s.now} })
	}
	for name, c := range map[string]struct {
		story              *story
		polls, early, read bool
	}{
		"unsubmitted":     {story: newStory().with(func(s *story) { s.submission = submissionFacts{} })},
		"just submitted":  {story: newStory(), polls: true, early: true},
		"queued":          {story: newStory().poll(pending).wait(time.Hour), polls: true},
		"linked":          {story: newStory().poll(running).runs().linked().wait(time.Hour), polls: true},
		"link just lost":  {story: newStory().poll(running).runs().with(func(s *story) { s.link.lostAt = s.now }), polls: true, early: true, read: true},
		"link long lost":  {story: newStory().poll(running).runs().with(func(s *story) { s.link.lostAt = s.now }).wait(time.Hour), polls: true, read: true},
		"search is due":   {story: unsure().poll().wait(credentialLife), polls: true, early: true, read: true},
		"search goes on":  {story: unsure().poll().wait(2 * time.Minute).poll(), polls: true, read: true},
		"finished":        {story: newStory().poll(running).ends("", 0).with(func(s *story) { s.shown() }), polls: true},
		"finished, ended": {story: newStory().ends("", 0).with(func(s *story) { s.shown() }).poll(inQueue("7", batch.Completed))},
	} {
		m := c.story.moment()
		polls, early, read := c.story.wantsPolls(m.timing), c.story.wantsEarlyPoll(m, false), c.story.wantsRead(m)
		if polls != c.polls || early != c.early || read != c.read {
			t.Errorf("%s: polls %t, early %t, reads the folder %t", name, polls, early, read)
		}
	}
	if s := unsure().poll().wait(credentialLife).poll().read(""); !s.searchFailed(s.moment()) {
		t.Error("an attempt that has left no trace must allow another")
	}
	if s := unsure().wait(time.Hour).poll().read(""); s.searchFailed(s.moment()) {
		t.Error("a controller that has hung may answer squeue before it takes up the sbatch that waited")
	}
}

func TestOnlySlurmsOwnChoiceOfLimitIsLowered(t *testing.T) {
	limited := func(state batch.State, limit time.Duration) *story {
		own := inQueue("7", state)
		own.TimeLimit = limit
		return newStory().poll(own)
	}
	adopt := func(s *story) { s.adopted = true }
	for name, c := range map[string]struct {
		story *story
		want  bool
	}{
		"shorter":              {limited(batch.Pending, time.Minute), false},
		"longer":               {limited(batch.Pending, 2*time.Hour).with(adopt), true},
		"unlimited":            {limited(batch.Running, 0), true},
		"raised":               {limited(batch.Pending, 2*time.Hour).with(func(s *story) { s.queue.limitAccepted = true }), false},
		"raised with no agent": {limited(batch.Running, 2*time.Hour).with(adopt), false},
	} {
		if got := c.story.exceeds(time.Hour); got != c.want || c.story.exceeds(0) {
			t.Errorf("%s: exceeds an hour: %t, exceeds no ceiling: %t", name, got, c.story.exceeds(0))
		}
	}
}
