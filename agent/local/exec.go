package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
	"golang.org/x/term"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	utilexec "k8s.io/client-go/util/exec"

	"github.com/vkubelet/vkubelet/provider"
)

// execFailurePrefix is what the streaming library puts before any failure, even a mistyped command.
const execFailurePrefix = "Internal error occurred: error executing command in container: "

func execCommand() Command {
	return Command{
		Name: "exec", Summary: "run a command in a container", usage: "POD [flags] -- COMMAND [ARGUMENT...]", takesPod: true,
		details: "It asks the agent on this host, and needs no API server. With no -n, the pod may be in any namespace.\nIt exits with the command's exit code.",
		define: func(flags *pflag.FlagSet) action {
			a := &execAction{flags: flags}
			a.define(flags)
			flags.BoolVarP(&a.stdin, "stdin", "i", false, "pass standard input to the command")
			flags.BoolVarP(&a.tty, "tty", "t", false, "with -i, give the command a terminal")
			flags.BoolVarP(&a.quiet, "quiet", "q", false, "print only the command's own output")
			return a
		},
	}
}

type execAction struct {
	target
	flags             *pflag.FlagSet
	stdin, tty, quiet bool
}

func (a *execAction) run(ctx context.Context, s *Session, args []string) error {
	if a.flags.ArgsLenAtDash() != 1 || len(args) < 2 {
		return usagef("exec takes a pod's name, then --, and then a command")
	}
	pod, err := a.findPod(ctx, s, args[0])
	if err != nil {
		return err
	}
	if provider.IsTerminal(pod.Status.Phase) {
		return fmt.Errorf("pod %s has ended, in phase %s, so nothing can run in it", pod.Name, pod.Status.Phase)
	}
	notes := s.Stderr
	if a.quiet {
		notes = io.Discard
	}
	container, err := a.chooseContainer(pod, notes)
	if err != nil {
		return err
	}
	a.tty = a.tty && a.stdin
	if a.tty && !term.IsTerminal(int(s.Stdin.Fd())) {
		fmt.Fprintln(notes, "Unable to use a TTY: standard input is not a terminal")
		a.tty = false
	}

	query := url.Values{"command": args[1:]}
	query.Set("input", strconv.FormatBool(a.stdin))
	query.Set("output", "true")
	query.Set("error", "true")
	query.Set("tty", strconv.FormatBool(a.tty))
	err = a.stream(ctx, s, agentURL(path.Join("/exec", pod.Namespace, pod.Name, container), query))
	if exit, ok := errors.AsType[utilexec.CodeExitError](err); ok {
		fmt.Fprintln(notes, exit)
		return exitCode(exit.Code)
	}
	if err != nil && strings.HasPrefix(err.Error(), execFailurePrefix) {
		return errors.New(strings.TrimPrefix(err.Error(), execFailurePrefix))
	}
	return err
}

// stream connects the session to the command until that ends.
func (a *execAction) stream(ctx context.Context, s *Session, target *url.URL) error {
	ctx, fail, stop := untilSignal(ctx)
	defer stop()
	// client-go only logs a failure of these, and would then report the command's success.
	streams := remotecommand.StreamOptions{Stdout: watchedWriter{s.Stdout, fail}, Tty: a.tty}
	if a.stdin {
		streams.Stdin = watchedReader{s.Stdin, fail}
	}
	if a.tty {
		terminal, err := makeRaw(ctx, s.Stdin)
		if err != nil {
			return err
		}
		defer terminal.restore()
		streams.TerminalSizeQueue = terminal
	} else {
		streams.Stderr = watchedWriter{s.Stderr, fail}
	}

	upgrader := &upgrader{session: s}
	executor, err := remotecommand.NewSPDYExecutorForTransports(upgrader, spdy.NewUpgraderForStreaming(upgrader), http.MethodPost, target)
	if err != nil {
		return err
	}
	err = executor.StreamWithContext(ctx, streams)
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, syscall.EPIPE):
		return killedBy(syscall.SIGPIPE) // quietly, as other programs end in `| head`
	case cause != nil:
		return cause
	case err == nil && !upgrader.sawOutcome.Load():
		return errors.New("lost the agent before the command had ended")
	}
	return err
}

type watchedWriter struct {
	w    io.Writer
	fail context.CancelCauseFunc
}

func (w watchedWriter) Write(p []byte) (int, error) {
	n, err := w.w.Write(p)
	if err != nil {
		w.fail(err)
	}
	return n, err
}

type watchedReader struct {
	r    io.Reader
	fail context.CancelCauseFunc
}

func (r watchedReader) Read(p []byte) (int, error) {
	n, err := r.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.fail(err)
	}
	return n, err
}
