package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	clientexec "k8s.io/client-go/util/exec"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// streamCheck tries one kind of stream on a node whose pods are processes on this machine.
type streamCheck func(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd)

// overEachProtocol runs a test twice, with a kubectl that speaks SPDY and one that speaks WebSocket.
func overEachProtocol(t *testing.T, test streamCheck) {
	t.Helper()
	n := harness.StartNode(t)
	for name, webSocket := range map[string]string{"SPDY": "false", "WebSocket": "true"} {
		t.Run(name, func(t *testing.T) {
			n := n.In(t)
			test(t, n, func(args ...string) *exec.Cmd {
				cmd := n.Command(args...)
				cmd.Env = append(cmd.Env, "KUBECTL_REMOTE_COMMAND_WEBSOCKETS="+webSocket, "KUBECTL_PORT_FORWARD_WEBSOCKETS="+webSocket)
				return cmd
			})
		})
	}
}

func noise() []byte {
	data := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // It cannot fail.
	return data
}

func TestExec(t *testing.T) {
	t.Parallel()
	overEachProtocol(t, checkExec)
}

func checkExec(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd) {
	pod := n.Run(anyPod(n, `echo "$SCRATCH $(id -u) $(pwd -P)"; `+harness.Idle))
	expect.Equal(t, "environment, user and folder",
		harness.Succeed(t, kubectl("exec", pod.Name, "--", "sh", "-c", `echo "$SCRATCH $(id -u) $(pwd -P)"`)), n.AwaitLogs(pod, "\n"))
	expect.Equal(t, "outcome", harness.Execute(t, kubectl("exec", pod.Name, "--", "sh", "-c", "echo out; echo err >&2; exit 3")),
		harness.Outcome{Stdout: "out\n", Stderr: "err\ncommand terminated with exit code 3\n", Code: 3})
	expect.Contains(t, "a missing program", harness.Execute(t, kubectl("exec", pod.Name, "--", "no-such-program")).Stderr, "no-such-program")

	cat := kubectl("exec", "--stdin", pod.Name, "--", "cat")
	cat.Stdin = bytes.NewReader(noise())
	expect.Equal(t, "stdin came back whole", harness.Succeed(t, cat) == string(noise()), true)
	harness.UseTerminal(t, kubectl("exec", "--stdin", "--tty", pod.Name, "--", "sh", "-c", harness.TerminalScript))
}

func TestAttach(t *testing.T) {
	t.Parallel()
	overEachProtocol(t, checkAttach)
}

func checkAttach(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd) {
	pod := anyPod(n, harness.EchoScript)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).StdinOnce = true, true
	pod = n.Run(pod)
	harness.Converse(t, kubectl("attach", "--stdin", pod.Name))
	expect.Equal(t, "the end", endingOf(n.Await(pod, "finish", harness.Finished)), "Completed 0")
	expect.Contains(t, "logs", n.Logs(pod), "got hello\n", "closed\n")

	pod = anyPod(n, harness.TerminalScript)
	harness.MainOf(pod).Stdin, harness.MainOf(pod).TTY = true, true
	pod = n.Run(pod)
	harness.UseTerminal(t, kubectl("attach", "--stdin", "--tty", pod.Name))
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

func TestCopy(t *testing.T) {
	t.Parallel()
	overEachProtocol(t, func(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd) {
		pod := n.Run(anyPod(n, harness.Idle))
		sent, received := filepath.Join(t.TempDir(), "sent"), filepath.Join(t.TempDir(), "received")
		expect.NoError(t, os.WriteFile(sent, noise(), 0o644))
		harness.Succeed(t, kubectl("cp", sent, pod.Name+":copy"))
		harness.Succeed(t, kubectl("cp", pod.Name+":copy", received))
		data, err := os.ReadFile(received)
		expect.NoError(t, err)
		expect.Equal(t, "the file came back whole", bytes.Equal(data, noise()), true)
	})
}

func TestPortForward(t *testing.T) {
	t.Parallel()
	overEachProtocol(t, checkPortForward)
}

func checkPortForward(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd) {
	port := serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		_, _ = w.Write(noise())
	})
	pod := anyPod(n, harness.Idle)
	harness.MainOf(pod).Ports = []v1.ContainerPort{{ContainerPort: port}}
	pod = n.Run(pod)
	local := harness.Forwarded(t, kubectl("port-forward", "--address=127.0.0.1", pod.Name, fmt.Sprint(":", port)))
	for range 3 {
		_, body := harness.Request(t, &rest.Config{Host: "http://" + local, Timeout: expect.Patience}, http.MethodGet, "/")
		expect.Equal(t, "the response came whole", body == string(noise()), true)
	}
}

// The API server turns kubectl's WebSocket into SPDY, so only a direct call tries the node's own.
func TestExecOverWebSocketStraightToTheNode(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("direct", harness.Idle))
	config := n.As(controlplane.Admin())
	query := url.Values{"command": {"sh", "-c", "head -n 1; echo err >&2; exit 3"}, "input": {"1"}, "output": {"1"}, "error": {"1"}}
	executor, err := remotecommand.NewWebSocketExecutorForProtocols(config, http.MethodGet,
		fmt.Sprintf("%s/exec/%s/%s/main?%s", config.Host, n.Name, pod.Name, query.Encode()), "v4.channel.k8s.io")
	expect.NoError(t, err)

	// Version 4 of the protocol cannot close stdin, so it stays open.
	open, keepOpen := io.Pipe()
	defer keepOpen.Close()
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	var stdout, stderr harness.Transcript
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{
		Stdin: io.MultiReader(strings.NewReader("out\n"), open), Stdout: &stdout, Stderr: &stderr,
	})
	exit, ok := errors.AsType[clientexec.CodeExitError](err)
	if !ok {
		t.Fatalf("want an exit code, got %v", err)
	}
	expect.Equal(t, "outcome", harness.Outcome{Stdout: stdout.String(), Stderr: stderr.String(), Code: exit.Code},
		harness.Outcome{Stdout: "out\n", Stderr: "err\n", Code: 3})
}
