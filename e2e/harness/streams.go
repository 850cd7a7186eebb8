package harness

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/creack/pty"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Transcript collects the output of a command that is still running.
type Transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

// Follow starts the command, which the end of the test ends at the latest.
func Follow(t *testing.T, cmd *exec.Cmd) *Transcript {
	t.Helper()
	out := &Transcript{}
	cmd.Stdout, cmd.Stderr = out, out
	expect.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return out
}

func (s *Transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *Transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

func (s *Transcript) Await(t *testing.T, part string) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("%q in kubectl's output", part), func(context.Context) error {
		if text := s.String(); !strings.Contains(text, part) {
			return fmt.Errorf("it ends with %q", text[max(0, len(text)-1000):])
		}
		return nil
	})
}

// TerminalScript shows its terminal's size and name for each line of input, and ends at "quit".
const TerminalScript = `while read -r line; do [ "$line" = quit ] && exit 0; echo "size $(stty size) on $(tty)"; done`

// UseTerminal drives TerminalScript through a kubectl that runs on a real terminal,
// and returns all that was shown.
func UseTerminal(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	expect.NoError(t, err)
	defer terminal.Close()
	t.Cleanup(func() { _ = cmd.Wait() })
	out := &Transcript{}
	go func() { _, _ = io.Copy(out, terminal) }()
	awaitSize := func(size string) {
		expect.Eventually(t, "the terminal to be "+size, func(context.Context) error {
			if strings.Contains(out.String(), "size "+size) {
				return nil
			}
			_, err := terminal.WriteString("\r")
			return errors.Join(fmt.Errorf("the output is %q", out), err)
		})
	}
	awaitSize("30 100")
	expect.NoError(t, pty.Setsize(terminal, &pty.Winsize{Rows: 50, Cols: 132}))
	awaitSize("50 132")
	_, err = terminal.WriteString("quit\r")
	expect.NoError(t, err)
	if err := cmd.Wait(); err != nil {
		t.Errorf("kubectl: %v\n%s", err, out)
	}
	return out.String()
}

// EchoScript answers each line of input on both outputs, and says when the input ends.
const EchoScript = `while read -r line; do echo "got $line"; echo "err $line" >&2; done; echo closed`

// Converse talks to EchoScript through a kubectl, and then closes its input.
func Converse(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	stdin, err := cmd.StdinPipe()
	expect.NoError(t, err)
	out := Follow(t, cmd)
	_, err = io.WriteString(stdin, "hello\n")
	expect.NoError(t, err)
	out.Await(t, "got hello\n")
	out.Await(t, "err hello\n")
	expect.NoError(t, stdin.Close())
	expect.NoError(t, cmd.Wait())
}

// Forwarded starts a kubectl port-forward, and returns where it listens on 127.0.0.1.
func Forwarded(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out := Follow(t, cmd)
	out.Await(t, " -> ")
	return regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(out.String())
}
