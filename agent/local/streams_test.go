package local

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/vkubelet/vkubelet/provider"
)

func TestLogs(t *testing.T) {
	startAgent(t, backend{logs: func(c provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
		switch {
		case c.Name == "proxy":
			return provider.ErrNotStarted
		case c.Name == "backup":
			fmt.Fprint(w, "half")
			return errors.New("the disk failed")
		case opts.TailLines != nil:
			fmt.Fprintln(w, *opts.TailLines, opts.Follow, opts.Previous, opts.Timestamps, opts.SinceSeconds, opts.LimitBytes)
		case !opts.Since.IsZero():
			fmt.Fprintln(w, opts.Since.Unix())
		default:
			fmt.Fprintln(w, c.Pod, c.Name)
		}
		return nil
	}}, somePods()).expect(map[string]outcome{
		"logs web":                           {0, "shop-web app\n", "Defaulted container \"app\" out of: app, proxy, setup (init)\n"},
		"logs pod/web setup":                 {0, "shop-web setup\n", ""},
		"logs db --namespace shop":           {0, "shop-db main\n", ""},
		"logs db":                            {1, "", "namespaces lab, shop: choose one with -n"},
		"logs web -n lab":                    {1, "", `not found in namespace "lab"`},
		"logs web -c absent":                 {1, "", "container absent is not valid for pod web"},
		"logs web --all-containers --prefix": {1, "[pod/web/setup] shop-web setup\n[pod/web/app] shop-web app\n", `container "proxy" in pod "web" is waiting to start`},
		"logs db -nshop backup":              {1, "half\nunable to read the rest of the log: the disk failed\n", "broke off"},

		"logs held -fp --tail 0 --timestamps --since 1500ms --limit-bytes=9": {0, "0 true true true 2 9\n", ""},
		"logs held --since-time 1970-01-01T01:01:00+01:00":                   {0, "60\n", ""},

		"logs":                               {2, "", "a pod's name"},
		"logs web app -c app":                {2, "", "not both"},
		"logs web app --all-containers":      {2, "", "not both"},
		"logs web --since 1s --since-time x": {2, "", "not both"},
		"logs web --since-time yesterday":    {2, "", "--since-time must be a time"},
		"logs web --tail -2":                 {2, "", "--tail must be"},
	})
}

func TestExecCarriesBytesAndTheExitCode(t *testing.T) {
	a := startAgent(t, backend{exec: func(_ context.Context, command []string, s provider.Streams) error {
		if s.Stdin != nil {
			_, err := io.Copy(s.Stdout, s.Stdin)
			return err
		}
		fmt.Fprint(s.Stdout, command)
		fmt.Fprint(s.Stderr, "oops;")
		return &provider.ExitError{Code: 42}
	}}, somePods())
	a.expect(map[string]outcome{
		"exec held -- ls -it --namespace a&b=%zz --": {42, "[ls -it --namespace a&b=%zz --]", "oops;command terminated with exit code 42\n"},
		"exec held ls": {2, "", "then --"},
		"exec held --": {2, "", "then a command"},
		"exec -- ls":   {2, "", "a pod's name"},
	})

	data := make([]byte, 3<<20)
	rand.Read(data)
	stdin, feed := pipe(t)
	go func() {
		_, _ = feed.Write(data)
		_ = feed.Close()
	}()
	if got := a.run("exec held -it -- cat", stdin); got.code != 0 || got.stdout != string(data) || !strings.Contains(got.stderr, "Unable to use a TTY") {
		t.Errorf("exit code %d with %d of %d bytes, and %q", got.code, len(got.stdout), len(data), got.stderr)
	}

	readOnly, _ := pipe(t)
	reader, unread := pipe(t)
	must(t, reader.Close())
	for stdout, want := range map[*os.File]int{readOnly: 1, unread: 141} {
		if code := a.runIn(t.Context(), a.session(nil, stdout, io.Discard), "exec held -- ls"); code != want {
			t.Errorf("output that cannot be written gave exit code %d, want %d", code, want)
		}
	}
}

func TestExecRestoresTheTerminalWhenTheAgentStops(t *testing.T) {
	master, terminal, err := pty.Open()
	must(t, err)
	defer master.Close()
	defer terminal.Close()
	must(t, pty.Setsize(master, &pty.Winsize{Rows: 30, Cols: 100}))
	state := func(file *os.File) term.State {
		state, err := term.GetState(int(file.Fd()))
		must(t, err)
		return *state
	}
	before := state(terminal)

	sized := make(chan provider.TerminalSize)
	a := startAgent(t, backend{exec: func(ctx context.Context, _ []string, s provider.Streams) error {
		sized <- <-s.Resize
		<-ctx.Done()
		return nil
	}}, somePods())
	ended := make(chan outcome)
	go func() { ended <- a.run("exec -ti held -- sh", terminal) }()
	if size := <-sized; size != (provider.TerminalSize{Width: 100, Height: 30}) || state(terminal) == before {
		t.Errorf("the size is %v, or the terminal is not raw", size)
	}
	a.stop()
	if got := <-ended; got.code != 1 || got.stderr != "vk: the node's agent is shutting down\n" || state(terminal) != before {
		t.Errorf("it ended with %#v, or the terminal is still raw", got)
	}
}
