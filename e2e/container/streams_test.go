package container

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func logFiles(t *testing.T, n node) {
	pod := n.pod("echo out; echo err >&2")
	expect.Contains(t, "logs", n.Output(pod), "out\n", "err\n")
	pod = n.Get(pod)
	dir := fmt.Sprintf("/var/log/pods/%s_%s_%s", pod.Namespace, pod.Name, pod.UID)
	file := read(t, dir+"/main/0.log")
	for _, record := range []string{"stdout F out", "stderr F err"} {
		if !regexp.MustCompile(`(?m)^\d{4}-\d\d-\d\dT\S+ ` + record + `$`).MatchString(file) {
			t.Errorf("no record %q in:\n%s", record, file)
		}
	}
	links, err := filepath.Glob(fmt.Sprintf("/var/log/containers/%s_%s_main-*.log", pod.Name, pod.Namespace))
	if err != nil || len(links) != 1 {
		t.Fatalf("want one link to the log, got %q: %v", links, err)
	}
	expect.Equal(t, "the log through its link", read(t, links[0]), file)

	n.remove(pod)
	expect.Eventually(t, "the logs to go", func(context.Context) error {
		if exists(dir) || exists(links[0]) {
			return fmt.Errorf("%s or its link is left", dir)
		}
		return nil
	})
}

func execInside(t *testing.T, n node) {
	show := `echo $SCRATCH $(id) $(pwd) $(cat /proc/self/cgroup) $(grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status)`
	pod := n.pod(show + "; " + idle)
	harness.MainOf(pod).WorkingDir = "/tmp"
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{
		RunAsUser: new(int64(5)), AllowPrivilegeEscalation: new(false),
		SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
	}
	pod = n.Run(pod)
	expect.Equal(t, "what a command inherits", n.exec(pod, show)+"\n", n.AwaitLogs(pod, "\n"))

	cmd := n.Command("exec", "--stdin", pod.Name, "--", "sh", "-c", "cat; echo err >&2; exit 3")
	cmd.Stdin = strings.NewReader("in\n")
	expect.Equal(t, "outcome", harness.Execute(t, cmd), harness.Outcome{Stdout: "in\n", Stderr: "err\ncommand terminated with exit code 3\n", Code: 3})
	expect.Contains(t, "a missing program", harness.Execute(t, n.Command("exec", pod.Name, "--", "no-such-program")).Stderr, "no-such-program")
	expect.Equal(t, "with a child in the background", n.exec(pod, "(sleep 1; echo late) & echo early"), "early\nlate")
	n.onTerminal("exec", pod.Name, "--", "sh", "-c", harness.TerminalScript)
}

func (n node) onTerminal(verb string, args ...string) {
	n.T.Helper()
	shown := harness.UseTerminal(n.T, n.Command(append([]string{verb, "--stdin", "--tty"}, args...)...))
	expect.Contains(n.T, "the terminal's name", shown, "/dev/pts/")
}

func attach(t *testing.T, n node) {
	pod := n.pod(harness.EchoScript)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).StdinOnce = true, true
	pod = n.Run(pod)
	harness.Converse(t, n.Command("attach", "--stdin", pod.Name))
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)

	pod = n.pod(harness.TerminalScript)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).TTY = true, true
	pod = n.Run(pod)
	n.onTerminal("attach", pod.Name)
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

// The server listens on the pod's loopback alone.
func portForward(t *testing.T, n node) {
	pod := n.Run(n.pod("hostname >/tmp/index.html; httpd -h /tmp -p 127.0.0.1:80; echo up; " + idle))
	n.AwaitLogs(pod, "up")
	awaitAnswer(t, harness.Forwarded(t, n.Command("port-forward", "--address=127.0.0.1", pod.Name, ":80")), pod)
}

func probes(t *testing.T, n node) {
	pod := n.pod(serve)
	main := harness.MainOf(pod)
	main.StartupProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 100, TimeoutSeconds: 30,
		ProbeHandler: v1.ProbeHandler{Exec: harness.Hook("test -e /hooked").Exec}}
	main.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30,
		ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt(80), Path: "/index.html"}}}
	main.Lifecycle = &v1.Lifecycle{PostStart: harness.Hook("touch /hooked"), PreStop: harness.Hook("note pre-stop $(hostname)")}
	pod = n.Run(pod)
	n.exec(pod, "rm /tmp/index.html")
	n.Await(pod, "be unready", harness.NotReady)
	n.Delete(pod)
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(n.AwaitGone(pod), "main").State), "Completed 0")
	expect.Equal(t, "the preStop hook's note", n.Notes("pre-stop", 1), []string{pod.Name})
}
