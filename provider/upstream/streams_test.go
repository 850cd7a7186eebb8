package upstream_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"

	"github.com/vkubelet/vkubelet/provider"
)

func TestLogOptions(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		var asked *api.ContainerLogOpts
		f.logs = func(opts api.ContainerLogOpts) io.ReadCloser {
			asked = &opts
			return io.NopCloser(strings.NewReader("text"))
		}
		pod := ready(f.start(t), server("web"))
		earlier := time.Now().Add(-time.Minute)
		for _, c := range []struct {
			opts  provider.LogOptions
			asked *api.ContainerLogOpts
			text  string
		}{
			{provider.LogOptions{Previous: true, Timestamps: true, TailLines: new(int64(3))}, &api.ContainerLogOpts{Previous: true, Timestamps: true, Tail: 3}, "text"},
			{provider.LogOptions{LimitBytes: 2, Since: earlier}, &api.ContainerLogOpts{LimitBytes: 2, SinceTime: earlier}, "te"},
			{provider.LogOptions{Since: earlier, SinceSeconds: 60}, &api.ContainerLogOpts{SinceSeconds: 60}, "text"},
			{provider.LogOptions{TailLines: new(int64(0))}, nil, ""},
			{provider.LogOptions{TailLines: new(int64(0)), Follow: true}, &api.ContainerLogOpts{Follow: true, SinceTime: time.Now()}, "text"},
		} {
			asked = nil
			text, err := pod.Logs("main", c.opts)
			want(t, "the error", err, nil)
			want(t, "the options", asked, c.asked)
			want(t, "the text", text, c.text)
		}
	})
}

func TestStreamsEndBeforeTheNameIsUsedAgain(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		logs, _ := io.Pipe()
		f.logs = func(api.ContainerLogOpts) io.ReadCloser { return logs }
		agent := f.start(t)
		old := ready(agent, server("web"))
		execs := make(chan context.Context, 1)
		f.hook("RunInContainer", func(ctx context.Context, _ string) error {
			execs <- ctx
			<-ctx.Done()
			return nil
		})
		ended := make(chan error)
		go func() {
			ended <- agent.Provider.(provider.LogReader).Logs(t.Context(), old.Ref("main"), provider.LogOptions{Follow: true}, io.Discard)
		}()
		go func() {
			ended <- agent.Provider.(provider.Executor).Exec(t.Context(), old.Ref("main"), []string{"sh"}, provider.Streams{})
		}()
		pass(0)
		exec := <-execs
		f.hook("CreatePod", func(context.Context, string) error {
			if exec.Err() == nil {
				t.Error("the name was used again while the old pod's exec went on")
			}
			return nil
		})
		old.Stop(0)
		ready(agent, server("web"))
		want(t, "the streams' errors", errors.Join(<-ended, <-ended), nil)
	})
}

func TestDial(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		dialer := agent.Provider.(provider.Dialer)
		conn, err := dialer.Dial(t.Context(), pod.Spec.UID, 80)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		_, err = io.WriteString(conn, "hello")
		want(t, "the errors", errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite()), nil)
		answer, _ := io.ReadAll(conn)
		want(t, "the answer after a half close", string(answer), "HELLO")

		refused := errors.New("connection refused")
		f.failWith("PortForward", refused)
		if _, err := dialer.Dial(t.Context(), pod.Spec.UID, 80); !errors.Is(err, refused) {
			t.Errorf("Dial gave %v, want the provider's error", err)
		}
	})
}
