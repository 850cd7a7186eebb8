package soak

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

func TestEachCheckCanFail(t *testing.T) {
	second := func(n int64) time.Time { return time.Unix(1000+n, 0) }
	during, before := []span{{second(2), second(3)}}, []span{{second(-9), second(-8)}}
	unknown := func(p *podStory) { p.exits[0].Reason, p.exits[0].ExitCode = reasonUnknown, sigkillCode }
	logged := func(text string) func(*podStory) { return func(p *podStory) { p.logs[0].text = text } }
	ran := func(runs ...run) func(*podStory) { return func(p *podStory) { p.runs[mainName] = runs } }
	failed := run{starts: 1, policy: v1.RestartPolicyNever, ended: true, code: 42, lines: 3}
	interrupted := run{starts: 1, policy: v1.RestartPolicyAlways, powerCut: true}
	initRan := func(runs ...run) func(*podStory) {
		return func(p *podStory) { p.last.Spec.InitContainers, p.runs[initName] = make([]v1.Container, 1), runs }
	}
	prepared := run{starts: 1, policy: v1.RestartPolicyAlways, ended: true}
	preparedBeforeCut := run{starts: 1, policy: v1.RestartPolicyAlways, ended: true, powerCut: true}
	restarted := func(change func(*podStory)) func(*podStory) {
		return func(p *podStory) {
			change(p)
			p.logs, p.exits, p.last.Status.Phase = nil, nil, v1.PodRunning
		}
	}
	resumed := run{starts: 1, policy: v1.RestartPolicyAlways, offline: true}
	tolerating := func(finished time.Time, runs ...run) func(*podStory) {
		return restarted(func(p *podStory) {
			p.last.Spec.Tolerations = []v1.Toleration{stayWhileUnreachable()}
			p.finished = finished
			p.runs[mainName] = runs
		})
	}
	offlineBoot := [kinds][]span{cutPower: during, bootOffline: during}
	lapsed := func(labels map[string]string) func(*podStory) {
		return func(p *podStory) { p.last.Labels, p.lapses = labels, []time.Time{second(2)} }
	}
	executed := func(got outcome) func(*podStory) {
		return func(p *podStory) {
			p.sessions = []session{{during: span{second(1), second(4)}, want: outcome{stdout: "1\n2\n", stderr: "e\n", code: 9}, got: got}}
		}
	}
	for name, c := range map[string]struct {
		change func(*podStory)
		faults [kinds][]span
		want   string
	}{
		"sound":                     {func(*podStory) {}, [kinds][]span{}, ""},
		"ran twice":                 {ran(failed, failed), [kinds][]span{killKeeper: during}, "ran 2 times, though"},
		"restarted":                 {ran(run{starts: 1, policy: v1.RestartPolicyAlways}, failed), [kinds][]span{}, "restarted while"},
		"wrong code":                {func(p *podStory) { p.exits[0].ExitCode = 0 }, [kinds][]span{killKeeper: during}, "nothing explains"},
		"killed":                    {func(p *podStory) { p.exits[0].ExitCode = sigkillCode }, [kinds][]span{}, "nothing explains"},
		"stopped":                   {func(p *podStory) { p.exits[0].ExitCode = stoppedCode }, [kinds][]span{}, "nobody had deleted"},
		"unknown with no excuse":    {unknown, [kinds][]span{killAgent: during, killKeeper: before}, "nothing explains"},
		"unknown with one":          {unknown, [kinds][]span{killKeeper: during}, ""},
		"line lost":                 {logged("0 1\n0 3\n"), [kinds][]span{killAgent: during}, "lacks lines 2-2"},
		"last line lost":            {logged("0 1\n0 2\n"), [kinds][]span{}, "lacks lines 3-3"},
		"log lost":                  {logged(""), [kinds][]span{}, "lacks lines 1 to"},
		"line lost with the keeper": {logged("0 1\n0 3\n"), [kinds][]span{killKeeper: during}, ""},
		"line doubled":              {logged("0 1\n0 2\n0 2\n0 3\n"), [kinds][]span{killKeeper: during}, "line 2 after line 2"},

		"unknown after an orderly restart":   {unknown, [kinds][]span{restartKeeper: during, stopKeeper: during}, "nothing explains"},
		"line lost in an orderly restart":    {logged("0 1\n0 3\n"), [kinds][]span{restartKeeper: during}, "lacks lines 2-2"},
		"ended during an orderly restart":    {logged("0 1\n0 2\n"), [kinds][]span{restartKeeper: during}, ""},
		"line lost beside a flood":           {logged("0 1\n0 3\n"), [kinds][]span{floodLog: during, stopKeeper: during}, "lacks lines 2-2"},
		"unknown after a power cut":          {unknown, [kinds][]span{cutPower: during}, ""},
		"back after a power cut":             {restarted(ran(interrupted, prepared)), [kinds][]span{cutPower: during}, ""},
		"restarted beside a power cut":       {restarted(ran(interrupted, run{starts: 1}, prepared)), [kinds][]span{cutPower: during}, "restarted while run 1"},
		"ran twice across a power cut":       {restarted(ran(run{powerCut: true}, failed)), [kinds][]span{cutPower: during}, "ran 2 times, though"},
		"initialised twice":                  {restarted(initRan(prepared, prepared)), [kinds][]span{}, "init ran again"},
		"initialised anew after a power cut": {restarted(initRan(preparedBeforeCut, run{starts: 1})), [kinds][]span{cutPower: during}, ""},
		"never initialised":                  {restarted(initRan(interrupted)), [kinds][]span{cutPower: during}, "init had not succeeded"},

		"back offline":                    {tolerating(time.Time{}, interrupted, resumed), offlineBoot, ""},
		"back offline, and then done":     {tolerating(second(4), interrupted, resumed), offlineBoot, ""},
		"back offline with no toleration": {restarted(ran(interrupted, resumed)), offlineBoot, "does not tolerate"},
		"back offline though finished":    {tolerating(second(1), interrupted, resumed), offlineBoot, "had finished"},
		"back offline though terminating": {tolerating(time.Time{}, run{starts: 1, powerCut: true, signalled: true}, resumed), offlineBoot, "was terminating"},

		"made unready":          {lapsed(map[string]string{healthyLabel: "yes"}), [kinds][]span{fillDisk: during, killKeeper: during}, "made unready"},
		"unready by its probe":  {lapsed(nil), [kinds][]span{hangProbe: during}, ""},
		"true exec":             {executed(outcome{stdout: "1\n2\n", stderr: "e\n", code: 9}), [kinds][]span{}, ""},
		"exec's code lost":      {executed(outcome{stdout: "1\n2\n", stderr: "e\n"}), [kinds][]span{killKeeper: during}, "an exec at"},
		"exec's output lost":    {executed(outcome{stdout: "1\n", stderr: "e\n", code: 9}), [kinds][]span{killAgent: before}, "an exec at"},
		"exec cut short":        {executed(outcome{stdout: "1\n"}), [kinds][]span{killAgent: during}, ""},
		"exec's code false":     {executed(outcome{stdout: "1\n", code: sigkillCode}), [kinds][]span{killAgent: during}, "an exec at"},
		"exec's output foreign": {executed(outcome{stdout: "2\n"}), [kinds][]span{killAgent: during}, "an exec at"},
	} {
		p := &podStory{
			last: &v1.Pod{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(second(0))}, Status: v1.PodStatus{Phase: v1.PodFailed}},
			seen: second(5),
			runs: map[string][]run{mainName: {failed}},
			logs: []logSample{{container: mainName, text: "0 1\n0 2\n0 3\n", whole: true, final: true, during: span{second(0), second(6)}}},
			exits: []exit{{container: mainName, seen: second(5), ContainerStateTerminated: v1.ContainerStateTerminated{
				ContainerID: "process://first", Reason: "Error", ExitCode: 42,
			}}},
		}
		c.change(p)
		got := strings.Join(judge(p, past{faults: c.faults}, &tally{}), "; ")
		if !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%s: the verdict is %q, want %q", name, got, c.want)
		}
	}
	if err := (census{"mount /a": 1, "mount /b": 1}).beyond(census{"mount /a": 1}); err == nil || err.Error() != "mount /b: 1, up from 0" {
		t.Errorf("a leaked mount is reported as %v", err)
	}
}

func TestTheWitnessTellsAttemptsAndLapses(t *testing.T) {
	ended := func(id string) v1.ContainerState {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: id}}
	}
	running, waiting := v1.ContainerState{Running: &v1.ContainerStateRunning{}}, v1.ContainerState{Waiting: &v1.ContainerStateWaiting{}}
	var p podStory
	for i, status := range []v1.ContainerStatus{
		{ContainerID: "a", State: running, Ready: true},
		{ContainerID: "b", RestartCount: 1, State: running, LastTerminationState: ended("a")},
		{ContainerID: "b", RestartCount: 1, State: running, LastTerminationState: ended("a"), Ready: true},
		{ContainerID: "b", RestartCount: 1, State: running, LastTerminationState: ended("a")},
		{ContainerID: "b", RestartCount: 1, State: waiting, LastTerminationState: ended("b")},
		{ContainerID: "d", RestartCount: 3, State: ended("d"), LastTerminationState: ended("c")},
	} {
		status.Name = mainName
		p.see(&v1.Pod{Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{status}}}, false, time.Unix(int64(i), 0))
	}
	attempts := map[string]int{}
	for _, e := range p.exits {
		attempts[e.ContainerID] = e.attempt
	}
	expect.Equal(t, "attempts", attempts, map[string]int{"a": 0, "b": 1, "c": 2, "d": 3})
	expect.Equal(t, "lapses", p.lapses, []time.Time{time.Unix(3, 0)})
}

func TestTheShortestScheduleHasEveryKind(t *testing.T) {
	for seed := range uint64(100) {
		var all []fault
		for _, r := range schedule(seed, fewestFaults, true, true) {
			all = append(all, r.faults...)
		}
		for k := range kinds {
			if len(all) != fewestFaults || !slices.ContainsFunc(all, func(f fault) bool { return f.kind == k }) {
				t.Fatalf("seed %d gives %d faults, which should include %s: %v", seed, len(all), k, all)
			}
		}
	}
}
