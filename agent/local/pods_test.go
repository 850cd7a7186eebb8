package local

import (
	"context"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

func TestPods(t *testing.T) {
	a := startAgent(t, backend{}, somePods())
	a.expect(map[string]outcome{
		"pods": {0, "" +
			"NAMESPACE   NAME   READY   STATUS    RESTARTS   AGE\n" +
			"lab         db     0/1     NoImage   0          4d4h\n" +
			"lab         held   0/1     Held      0          4d4h\n" +
			"shop        db     0/2     Running   0          4d4h\n" +
			"shop        web    0/2     Running   0          4d4h\n", "\nlab/db: container main: no such image\nlab/held: it needs a Secret\n"},
		"pods pod/web -nshop --no-headers -owide": {0, "web   0/2   Running   0     4d4h   <none>   <none>   <none>   <none>\n", ""},
		"pods -o name -n lab -A -l app!=db":       {0, "pod/held\npod/web\n", ""},
		"pods web absent db -o name":              {1, "pod/web\npod/db\npod/db\n", `pod "absent" not found`},
		"pods absent -ojson":                      {1, "", `pod "absent" not found`},
		"pods deployment/web":                     {1, "", "names no pod"},
		"pods -n empty":                           {0, "", "No resources found in empty namespace."},
		"pods -n empty -oyaml":                    {0, "apiVersion: v1\nitems: []\nkind: List\nmetadata: {}\n", ""},
		"pods web -l app=web":                     {2, "", "not both"},
		"pods -l =":                               {2, "", "invalid selector"},
		"pods -o xml":                             {2, "", "allowed: json, name, wide, yaml"},
		"pods --watch":                            {2, "", "unknown flag: --watch\nRun 'vk pods --help'"},
	})
	var pod v1.Pod
	must(t, yaml.UnmarshalStrict([]byte(a.run("pods held -ojson", nil).stdout), &pod))
	if pod.Kind != "Pod" || pod.Status.Reason != "Held" {
		t.Errorf("a pod that is asked for alone is given as %+v", pod)
	}
}

func TestAFailedStartIsExplainedOnceForAllItsPods(t *testing.T) {
	exit := func(reason string) v1.ContainerState {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{Reason: reason, Message: "no such file"}}
	}
	backOff := v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: "back-off 10s"}}
	pods := somePods()
	for i, c := range []v1.ContainerStatus{
		{State: exit("StartError")},
		{State: backOff, LastTerminationState: exit("StartError")},
		{State: backOff, LastTerminationState: exit("Error")},
		{State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}, LastTerminationState: exit("StartError")},
	} {
		c.Name = "main"
		pods[i].Status = v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{c}}
	}
	if got, want := startAgent(t, backend{}, pods).run("pods", nil).stderr, "\nshop/db, shop/web: container main: no such file\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAStoppedAgentIsGivenUpOnWhileTheBodyIsUnsent(t *testing.T) {
	a := &agent{T: t, stateDir: t.TempDir()}
	listener, err := httpapi.ListenLocal(a.stateDir)
	must(t, err)
	defer listener.Close()
	endless, err := os.Open("/dev/zero")
	must(t, err)
	stalled, _ := io.Pipe()
	for _, body := range []io.ReadCloser{nil, endless, stalled} {
		_, err := a.session(nil, nil, nil).open(t.Context(), http.MethodPost, agentURL("/images", nil), body, 10*time.Millisecond)
		if err == nil || !strings.Contains(err.Error(), "has not answered for 10ms") {
			t.Errorf("with a body of %T: %v", body, err)
		}
	}
}

func TestListsAreServedWhileNoMoreStreamsAre(t *testing.T) {
	a := startAgent(t, backend{logs: func(_ provider.ContainerRef, _ provider.LogOptions, w io.Writer) error {
		_, err := io.WriteString(w, "begun")
		<-t.Context().Done()
		return err
	}}, somePods())
	for range 1000 {
		log, err := a.session(nil, nil, nil).open(context.Background(), http.MethodGet, agentURL("/containerLogs/lab/held/main", nil), nil, answerTimeout)
		must(t, err)
		t.Cleanup(func() { _ = log.Close() })
	}
	a.expect(map[string]outcome{"logs held": {1, "", "at most 1000 streams"}, "pods held -oname": {0, "pod/held\n", ""}})
}

func TestAgentThatCannotServeSaysWhy(t *testing.T) {
	startAgent(t, nil, nil).expect(map[string]outcome{"pods": {1, "", "starting, waiting for the API server, or a standby"}})
	startAgent(t, nil, somePods()).expect(map[string]outcome{"logs held": {1, "", "or a standby"}, "exec held -- ls": {1, "", "or a standby"}})

	a := startAgent(t, struct{ provider.Provider }{}, somePods())
	a.expect(map[string]outcome{
		"logs held":               {1, "", "does not support logs"},
		"exec held -- ls":         {1, "", "does not support exec"},
		"images":                  {1, "", "keeps no images"},
		"images import /dev/zero": {1, "", "keeps no images"},
	})
	a.stop()
	a.expect(map[string]outcome{"pods": {1, "", "no agent is running in the state directory " + a.stateDir + ": start it"}})
}

func TestColumnsAreTheAPIServers(t *testing.T) {
	now := time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)
	const (
		two       = "spec: {containers: [{name: a}, {name: b}]}\n"
		withInit  = "spec: {containers: [{name: a}], initContainers: [{name: side, restartPolicy: Always}, {name: init}]}\n"
		deleted   = "metadata: {deletionTimestamp: '2026-01-01T11:00:00Z'}\n"
		running   = "{ready: true, state: {running: {}}}"
		completed = "{state: {terminated: {reason: Completed}}}"
		side      = "{name: side, started: true, ready: true, restartCount: 1, state: {running: {}}}"
		crashing  = "{restartCount: 3, state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {finishedAt: '2026-01-01T11:58:30Z'}}}"
	)
	main := func(statuses ...string) string { return "containerStatuses: [" + strings.Join(statuses, ",") + "]" }
	inits := func(statuses ...string) string { return "initContainerStatuses: [" + strings.Join(statuses, ",") + "]" }
	status := func(phase string, parts ...string) string {
		return "status: {" + strings.Join(slices.Insert(parts, 0, "phase: "+phase), ",") + "}"
	}
	for _, tc := range []struct{ want, pod string }{
		{"0/2 Evicted 0", two + status("Failed", "reason: Evicted")},
		{"1/2 CrashLoopBackOff 3 (90s ago)", two + status("Running", main(running, crashing))},
		{"1/2 NotReady 0", two + status("Running", main(completed, running))},
		{"1/2 Running 0", two + status("Running", main(completed, running), "conditions: [{type: Ready, status: 'True'}]")},
		{"0/2 ExitCode:7 0", two + status("Failed", main(completed, "{state: {terminated: {exitCode: 7}}}"))},
		{"0/2 Signal:9 0", two + status("Failed", main("{state: {terminated: {exitCode: 137, signal: 9}}}", completed))},
		{"2/2 Terminating 0", deleted + two + status("Running", main(running, running))},
		{"0/2 Completed 0", deleted + two + status("Succeeded", main(completed, completed))},
		{"0/2 Unknown 0", deleted + two + status("Running", "reason: NodeLost")},
		{"0/2 Init:0/2 0", withInit + status("Pending", inits("{name: side, state: {waiting: {reason: PodInitializing}}}"))},
		{"1/2 Init:1/2 1", withInit + status("Pending", inits(side, running))},
		{"1/2 Init:CrashLoopBackOff 4 (90s ago)", withInit + status("Pending", inits(side, crashing))},
		{"2/2 Running 1", withInit + status("Running", inits(side, "{restartCount: 5, state: {terminated: {}}}"), main(running))},
		{"1/2 Init:Error 2", withInit + status("Running", inits("{name: side, restartCount: 2, state: {terminated: {exitCode: 1, reason: Error}}}"),
			main(running), "conditions: [{type: Initialized, status: 'True'}]")},
	} {
		var pod v1.Pod
		must(t, yaml.UnmarshalStrict([]byte(tc.pod), &pod))
		if got := strings.Join(podRow(&pod, now)[2:5], " "); got != tc.want {
			t.Errorf("got %q, want %q for\n%s", got, tc.want, tc.pod)
		}
	}
}
