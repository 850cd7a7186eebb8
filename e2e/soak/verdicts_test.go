package soak

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestEachCheckCanFail(t *testing.T) {
	second := func(n int64) time.Time { return time.Unix(1000+n, 0) }
	during, before := []span{{second(2), second(3)}}, []span{{second(-9), second(-8)}}
	unknown := func(p *podStory) { p.exits[0].Reason, p.exits[0].ExitCode = reasonUnknown, sigkillCode }
	logged := func(text string) func(*podStory) { return func(p *podStory) { p.logs[0].text = text } }
	ran := func(runs ...run) func(*podStory) { return func(p *podStory) { p.runs[mainName] = runs } }
	failed := run{starts: 1, policy: v1.RestartPolicyNever, ended: true, code: 42, lines: 3}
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
	} {
		p := &podStory{
			last: &v1.Pod{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(second(0))}, Status: v1.PodStatus{Phase: v1.PodFailed}},
			seen: second(5),
			runs: map[string][]run{mainName: {failed}},
			logs: []logSample{{container: mainName, text: "0 1\n0 2\n0 3\n", whole: true, final: true, during: span{second(0), second(6)}}},
			exits: []exit{{container: mainName, seen: second(5), ContainerStateTerminated: v1.ContainerStateTerminated{
				ContainerID: "process://uid_main_0", Reason: "Error", ExitCode: 42,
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
