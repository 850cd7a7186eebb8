package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// localCommand prepares a command at the node, which knows only the state directory.
func localCommand(n *harness.Node, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	n.T.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, n.Binary, args...)
	cmd.Env = []string{"VKUBELET_PROVIDER=any", "VKUBELET_STATE_DIR=" + n.StateDir()}
	return cmd
}

// expectLocalFailure wants exit code 1, with the parts in the message.
func expectLocalFailure(t *testing.T, cmd *exec.Cmd, parts ...string) {
	t.Helper()
	got := harness.Execute(t, cmd)
	expect.Equal(t, fmt.Sprint("the exit code of ", cmd.Args[1:]), got.Code, 1)
	expect.Contains(t, "the message", got.Stderr, parts...)
}

// withoutAges hides what depends on the moment at which a table was made.
func withoutAges(table string) string {
	return regexp.MustCompile(`\b(\d+[sm])+\b *`).ReplaceAllString(table, "age ")
}

func TestLocalCommandsNeedNoAPIServer(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	web := n.Pod("web", "echo one; echo two; await more; echo three; "+harness.Idle)
	web.Labels = map[string]string{"app": "web"}
	web.Spec.InitContainers = []v1.Container{n.Container("setup", "echo prepared"), n.Sidecar("proxy", harness.Idle)}
	stuck := n.Pod("stuck", harness.Idle)
	stuck.Spec.InitContainers = []v1.Container{n.Container("wait", harness.Idle)}
	web, stuck = n.Run(web), n.Create(stuck)
	n.Await(n.Create(n.Pod("failed", "exit 3")), "finish", harness.Finished)
	n.Await(stuck, "initialize", harness.Running("wait"))
	n.AwaitLogs(web, "two")

	// What kubectl shows now is what the node must show alone.
	kubectl := map[string]harness.Outcome{}
	for _, line := range []string{"pods", "pods -o wide --no-headers", "pods -l app=web -oname", "logs web", "logs pod/web setup", "logs web --tail=1 --timestamps", "exec web -- false"} {
		kubectl[line] = harness.Execute(t, n.Command(strings.Fields(strings.Replace(line, "pods", "get pods", 1))...))
	}
	n.Proxy.Cut()
	for line, want := range kubectl {
		words := strings.Fields(line)
		got := harness.Execute(t, localCommand(n, append([]string{words[0], "--namespace", n.Name}, words[1:]...)...))
		got.Stdout, want.Stdout = withoutAges(got.Stdout), withoutAges(want.Stdout)
		expect.Equal(t, line, got, want)
	}

	followed := harness.Follow(t, localCommand(n, "logs", "web", "-f", "--all-containers"))
	followed.Await(t, "two\n")
	n.Release("more")
	followed.Await(t, "three\n")
	followed.Await(t, "prepared\n")

	data := make([]byte, 1<<20)
	rand.Read(data)
	cat := localCommand(n, "exec", "web", "-i", "--", "sh", "-c", "cat; exit 7")
	cat.Stdin = bytes.NewReader(data)
	if got := harness.Execute(t, cat); got.Code != 7 || got.Stdout != string(data) {
		t.Errorf("cat gave %d of %d bytes, exit code %d and %q", len(got.Stdout), len(data), got.Code, got.Stderr)
	}
	expect.Contains(t, "the terminal", harness.UseTerminal(t, localCommand(n, "exec", "web", "-it", "--", "sh", "-c", harness.TerminalScript)), "on /dev/")
	expectLocalFailure(t, localCommand(n, "exec", "failed", "--", "true"), "has ended")
	expectLocalFailure(t, localCommand(n, "images"), "keeps no images")

	expect.Equal(t, "the exit code after SIGTERM", interruptShell(n, func(cmd *exec.Cmd) { _ = cmd.Process.Signal(syscall.SIGTERM) }), 143)
	expect.Equal(t, "the exit code after the agent's death", interruptShell(n, func(*exec.Cmd) { n.Kill() }), 1)
	expectLocalFailure(t, localCommand(n, "pods"), "no agent is running", n.StateDir())

	// The next agent replaces the socket, and has only its own records.
	n.Launch()
	expect.Eventually(t, "the log from an agent that never reached the API server", func(context.Context) error {
		if got := harness.Execute(t, localCommand(n, "logs", "web", "--tail=1")); got.Stdout != "three\n" {
			return fmt.Errorf("got %+v", got)
		}
		return nil
	})
	n.Stop()
	expect.Equal(t, "whether the socket outlasts the agent", exists(filepath.Join(n.StateDir(), "local")), false)
	n.Proxy.Restore()
	n.Start()
}

// interruptShell returns the exit code of an exec on a terminal, which must be as before afterwards.
func interruptShell(n *harness.Node, interrupt func(*exec.Cmd)) int {
	master, terminal, err := pty.Open()
	expect.NoError(n.T, err)
	defer master.Close()
	defer terminal.Close()
	modes := func() string {
		stty := exec.Command("stty", "-g")
		stty.Stdin = terminal
		return harness.Succeed(n.T, stty)
	}
	before := modes()

	cmd := localCommand(n, "exec", "-it", "web", "--", "sh", "-c", "echo begun; read -r line")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
	expect.NoError(n.T, cmd.Start())
	shown := &harness.Transcript{}
	go func() { _, _ = io.Copy(shown, master) }()
	shown.Await(n.T, "begun")
	expect.Equal(n.T, "whether the terminal is raw", modes() != before, true)
	interrupt(cmd)
	_ = cmd.Wait()
	expect.Equal(n.T, "the terminal's modes", modes(), before)
	return cmd.ProcessState.ExitCode()
}

func TestLocalCommandsOnAProviderWithNoHost(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=mock")
	n.Proxy.Cut()
	n.Launch()
	awaitRefusals(n)
	expectLocalFailure(t, localCommand(n, "pods"), "waiting for the API server")

	n.Proxy.Restore()
	n.AwaitServing()
	pod := n.Pod("web", "")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	n.Run(pod)
	table := n.Kubectl("get", "pods")
	n.Proxy.Cut()
	defer n.Proxy.Restore()
	expect.Equal(t, "the table", withoutAges(harness.Succeed(t, localCommand(n, "pods", "-n"+n.Name))), withoutAges(table))
	expect.Equal(t, "the completion", harness.Succeed(t, localCommand(n, "__complete", "logs", "w")), "web\n")
	expectLocalFailure(t, localCommand(n, "logs", "web"), "does not support logs")
	expectLocalFailure(t, localCommand(n, "exec", "web", "--", "true"), "does not support exec")
	expectLocalFailure(t, localCommand(n, "images", "import", n.Binary), "keeps no images")
}
