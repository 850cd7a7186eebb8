package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestRemoteStreamsAreProxied(t *testing.T) {
	t.Parallel()
	n := harness.StartRemote(t).StartHome()
	for name, check := range map[string]func(*harness.Node){
		"Logs": checkRemoteLogs, "Exec": checkRemoteExec, "Attach": checkRemoteAttach, "PortForward": checkRemotePortForward,
	} {
		t.Run(name, func(t *testing.T) { check(n.In(t)) })
	}
}

func checkRemoteLogs(n *harness.Node) {
	t := n.T
	pod := n.Pod("logs", `[ -e "$SCRATCH/crashed" ] || { note crashed yes; echo first run; exit 1; }; echo one; echo two; await more; echo three`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod = n.Await(n.Create(pod), "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "the last state", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Error 1")
	expect.Equal(t, "logs", n.AwaitLogs(pod, "two\n"), "one\ntwo\n")
	expect.Equal(t, "--previous", n.Kubectl("logs", "--previous", pod.Name), "first run\n")
	expect.Equal(t, "--tail=1", n.Kubectl("logs", "--tail=1", pod.Name), "two\n")
	expect.Equal(t, "--tail=0", n.Kubectl("logs", "--tail=0", pod.Name), "")

	follow := n.Command("logs", "--follow", pod.Name)
	out := harness.Follow(t, follow)
	out.Await(t, "two\n")
	n.Release("more")
	expect.NoError(t, follow.Wait())
	expect.Equal(t, "--follow", out.String(), "one\ntwo\nthree\n")
}

func checkRemoteExec(n *harness.Node) {
	t := n.T
	pod := n.Run(n.Pod("exec", harness.Idle))
	expect.Equal(t, "outcome", harness.Execute(t, n.Command("exec", pod.Name, "--", "sh", "-c", "echo out; echo err >&2; exit 3")),
		harness.Outcome{Stdout: "out\n", Stderr: "err\ncommand terminated with exit code 3\n", Code: 3})
	cat := n.Command("exec", "--stdin", pod.Name, "--", "cat")
	cat.Stdin = bytes.NewReader(noise())
	expect.Equal(t, "stdin came back whole", harness.Succeed(t, cat) == string(noise()), true)
	useTerminal(t, n.Command("exec", "--stdin", "--tty", pod.Name, "--", "sh", "-c", terminalScript))
}

func checkRemoteAttach(n *harness.Node) {
	t := n.T
	pod := n.Pod("attach", `while read -r line; do echo "got $line"; echo "err $line" >&2; done`)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).StdinOnce = true, true
	pod = n.Run(pod)
	attach := n.Command("attach", "--stdin", pod.Name)
	stdin, err := attach.StdinPipe()
	expect.NoError(t, err)
	out := harness.Follow(t, attach)
	_, err = io.WriteString(stdin, "hello\n")
	expect.NoError(t, err)
	out.Await(t, "got hello\n")
	out.Await(t, "err hello\n")
	expect.NoError(t, stdin.Close())
	expect.NoError(t, attach.Wait())
	expect.Equal(t, "the end", endingOf(n.Await(pod, "finish", harness.Finished)), "Completed 0")
}

func checkRemotePortForward(n *harness.Node) {
	t := n.T
	port := serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		_, _ = w.Write(noise())
	})
	pod := n.Pod("forward", harness.Idle)
	harness.MainOf(pod).Ports = []v1.ContainerPort{{ContainerPort: port}}
	pod = n.Run(pod)
	out := harness.Follow(t, n.Command("port-forward", "--address=127.0.0.1", pod.Name, fmt.Sprint(":", port)))
	out.Await(t, " -> ")
	local := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(out.String())
	for range 3 {
		_, body := harness.Request(t, &rest.Config{Host: "http://" + local, Timeout: expect.Patience}, http.MethodGet, "/")
		expect.Equal(t, "the response came whole", body == string(noise()), true)
	}
}
