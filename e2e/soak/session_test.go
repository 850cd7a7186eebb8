package soak

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	clientexec "k8s.io/client-go/util/exec"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// begun is the first output of a session.
const begun = "begun\n"

// session is one exec that got as far as its command.
type session struct {
	during    span
	got, want outcome
}

type outcome struct {
	stdout, stderr string
	code           int
	// failure is an error that is no exit code.
	failure string
}

func (o outcome) isStartOf(whole outcome) bool {
	return strings.HasPrefix(whole.stdout, o.stdout) && strings.HasPrefix(whole.stderr, o.stderr) && (o.code == 0 || o.code == whole.code)
}

// holdSession runs a command in a resident. It lasts a while, so that most faults find one in flight.
func (s *story) holdSession() {
	word, code := fmt.Sprintln(s.random.Uint64()), s.random.IntN(2)*s.random.IntN(100)
	script := fmt.Sprint(`echo begun; read -r word; echo "$word" >&2; sleep 0.7; echo "$word"; exit `, code)
	s.step("exec", func() error {
		began := time.Now()
		got := s.exec(script, word)
		// While the agent is away, the Node has its last port.
		if got.stdout+got.stderr == "" && got.code == 0 && got.failure != "" {
			return errors.New(got.failure)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		p := s.pod(s.name)
		p.sessions = append(p.sessions, session{span{began, time.Now()}, got, outcome{stdout: begun + word, stderr: word, code: code}})
		return nil
	})
}

// awaitSessions waits until each node has a session that is in its pause.
func awaitSessions(nodes []*node) {
	idle := func(n *node) bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		return !slices.ContainsFunc(n.execs.UnsortedList(), func(stdout *harness.Transcript) bool { return stdout.String() == begun })
	}
	if err := nodes[0].patiently(func() error {
		if i := slices.IndexFunc(nodes, idle); i >= 0 {
			return fmt.Errorf("no exec begins on %s", nodes[i].provider)
		}
		return nil
	}); err != nil {
		nodes[0].T.Error(err)
	}
}

// exec runs a script in the pod of the story's name, through the API server.
func (s *story) exec(script, input string) outcome {
	url := s.Admin.CoreV1().RESTClient().Post().Namespace(s.Name).Resource("pods").Name(s.name).SubResource("exec").
		VersionedParams(&v1.PodExecOptions{
			Container: mainName, Command: []string{"/bin/sh", "-c", script}, Stdin: true, Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	executor, err := remotecommand.NewSPDYExecutor(s.adminConfig, http.MethodPost, url)
	var stdout, stderr harness.Transcript
	s.mu.Lock()
	s.execs.Insert(&stdout)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.execs.Delete(&stdout)
	}()
	if err == nil {
		err = executor.StreamWithContext(s.ctx, remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &stdout, Stderr: &stderr})
	}
	got := outcome{stdout: stdout.String(), stderr: stderr.String()}
	if exit, ok := errors.AsType[clientexec.CodeExitError](err); ok {
		got.code = exit.Code
	} else if err != nil {
		got.failure = err.Error()
	}
	return got
}
