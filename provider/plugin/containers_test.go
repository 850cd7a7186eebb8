package plugin

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
)

func initAndMain() containerStatuses {
	return newContainerStatuses(&v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "main"}}}})
}

func summary(c containerStatuses) string {
	if c.done() {
		c.retractAssumed(now())
	}
	words := []string{string(c.phase(c.done()))}
	for _, status := range c.all() {
		switch state := status.State; {
		case state.Terminated != nil:
			words = append(words, fmt.Sprint(state.Terminated.Reason, ":", state.Terminated.ExitCode))
		case state.Running != nil:
			words = append(words, fmt.Sprint("ready:", status.Ready))
		default:
			words = append(words, state.Waiting.Reason)
		}
	}
	return strings.Join(words, " ")
}

func TestReportsBecomeStatuses(t *testing.T) {
	entry := func(list, name, state string) string {
		return fmt.Sprintf(`[{"UID":"u",%q:[{"name":%q,"state":%s}]}]`, list, name, state)
	}
	main := func(state string) string { return entry("containers", "main", state) }
	for _, c := range []struct {
		want    string
		replies []string
	}{
		{"Pending PodInitializing PodInitializing", []string{"null", main("{}"), entry("containers", "stranger", running)}},
		{"Pending PodInitializing ContainerCreating", []string{main(`{"waiting":{"reason":"Waiting for probes."}}`)}},
		{"Pending ready:false PodInitializing", []string{entry("initContainers", "init", running)}},
		{"Failed Error:3 PodInitializing", []string{entry("initContainers", "init", exit3)}},
		{"Running Completed:0 ready:true", []string{main(`{"running":{"startedAt":"yesterday"},"waiting":null}`)}},
		{"Failed Completed:0 Error:3", []string{entry("initContainers", "init", exit0), main(exit3)}},
		{"Running Completed:0 ready:false", []string{main(running + `,"ready":false`)}},
		{"Running Completed:0 JobHeld", []string{main(running), main(`{"waiting":{"reason":"JobHeld"}}`)}},
		{"Succeeded Completed:0 Completed:0", []string{main(exit0), main(running), main(exit3)}},
		{"Failed ContainerStatusUnknown:137 Error:3", []string{`[7,null,{"UID":[]},` + main(`{"running":{},"terminated":{"exitCode":3}}`)[1:]}},
		{"Failed ContainerStatusUnknown:137 Cancelled:137", []string{main(`{"terminated":{"reason":"Cancelled"}}`)}},
		{"Failed ContainerStatusUnknown:137 SlurmJobTimeout:0", []string{main(`{"terminated":{"exitCode":0,"reason":"SlurmJobTimeout"}}`)}},
	} {
		list := initAndMain()
		for _, reply := range c.replies {
			if err := parseReports([]byte(reply), func(r podReport) { list.update(r.UID, r, fullText, now()) }); err != nil {
				t.Errorf("%s: %v", reply, err)
			}
		}
		if got := summary(list); got != c.want {
			t.Errorf("%s: got %q, want %q", c.replies, got, c.want)
		}
	}
}

func FuzzStatusReply(f *testing.F) {
	f.Add(`[{"UID":"u","JID":7,"containers":[{"name":"main","ready":true,"state":{"running":{"startedAt":"9999-12-31T23:59:59-23:00"}}}]}]`)
	f.Add(`[{"UID":"u","initContainers":[{"name":"init","state":{"terminated":{"exitCode":1,"reason":"a b","message":"\u0000` + strings.Repeat("é ", 900) + `"}}}]}]`)
	f.Add(`[{"UID":"u","containers":[{"name":"main","state":{"terminated":{"exitCode":0}}}]},{"UID":"u","containers":[{"name":"main","state":{"waiting":{}}}]}]`)
	f.Add(`{"status":"ok"}`)
	f.Fuzz(func(t *testing.T, reply string) {
		list := initAndMain()
		_ = parseReports([]byte(reply), func(report podReport) {
			before := list.all()
			list.update("u", report, fullText, now())
			for i, status := range list.all() {
				if hasEnded(before[i]) && !isAssumed(before[i]) && !equality.Semantic.DeepEqual(before[i], status) {
					t.Errorf("%+v became %+v", before[i], status)
				}
				var messages []string
				if waiting := status.State.Waiting; waiting != nil {
					messages = append(messages, waiting.Message)
				}
				if isRunning(status) {
					messages = append(messages, "")
				}
				if exit := status.State.Terminated; exit != nil {
					messages = append(messages, exit.Message)
				}
				if len(messages) != 1 || len(messages[0]) > int(fullText) || !utf8.ValidString(messages[0]) || status.Name != before[i].Name {
					t.Errorf("unfit status %+v", status)
				}
				var decoded v1.ContainerStatus
				if data, err := json.Marshal(status); err != nil || json.Unmarshal(data, &decoded) != nil {
					t.Errorf("%+v does not survive JSON", status)
				}
			}
		})
	})
}
