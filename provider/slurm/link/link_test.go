package link

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const uid types.UID = "pod-1"

func keyOf(uid types.UID) []byte { return []byte("the key of the job of " + uid) }

func mainContainer() provider.ContainerRef { return provider.ContainerRef{Pod: uid, Name: "main"} }

func manifestOf(uid types.UID, revision int64) *spool.Manifest {
	return &spool.Manifest{Revision: revision, Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%.2000s", what, diff)
	}
}

func fails(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got error %v, want %v", what, got, want)
	}
}

// testAgent knows every pod whose UID begins with "pod-".
type testAgent struct {
	address   string
	connected chan *Job
	reports   chan *spool.Report
}

func (a *testAgent) Connected(job *Job)                    { a.connected <- job }
func (a *testAgent) Reported(_ types.UID, r *spool.Report) { a.reports <- r }

func (a *testAgent) Key(uid types.UID) []byte {
	if !strings.HasPrefix(string(uid), "pod-") {
		return nil
	}
	return keyOf(uid)
}

func (a *testAgent) Refresh(_ context.Context, uid types.UID) (*spool.Manifest, error) {
	return manifestOf(uid, 7), nil
}

// DialExport takes the port for one on the loopback, and refuses a Service that is not named after the pod.
func (a *testAgent) DialExport(ctx context.Context, uid types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error) {
	if service != serviceOf(uid) {
		return nil, fmt.Errorf("%s is not exported to %s", service, uid)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", fmt.Sprint("127.0.0.1:", port))
}

func serviceOf(uid types.UID) types.NamespacedName {
	return types.NamespacedName{Namespace: "shop", Name: string(uid)}
}

func serveOn(t *testing.T, listener net.Listener) *testAgent {
	a := &testAgent{address: listener.Addr().String(), connected: make(chan *Job, 8), reports: make(chan *spool.Report, 8)}
	served := make(chan error)
	go func() { served <- newListener(listener, slog.New(slog.DiscardHandler)).Serve(t.Context(), a) }()
	t.Cleanup(func() { must(t, <-served) })
	return a
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func dial(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (a *testAgent) connect(t *testing.T, pod *testPod) (*Job, *Agent) {
	t.Helper()
	agent, err := Connect(t.Context(), dial(t, a.address), uid, keyOf(uid), pod)
	must(t, err)
	return <-a.connected, agent
}

func linkTo(t *testing.T, pod *testPod) (*Job, *Agent) {
	t.Helper()
	return serveOn(t, listen(t)).connect(t, pod)
}

// testPod answers every kind of stream with run.
type testPod struct {
	run       func(ctx context.Context, command []string, streams provider.Streams) error
	manifests chan *spool.Manifest
}

func (p *testPod) SetManifest(m *spool.Manifest) { p.manifests <- m }

func (p *testPod) Logs(ctx context.Context, c provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	return p.run(ctx, []string{c.Name, fmt.Sprint(opts.TailLines != nil)}, provider.Streams{Stdout: w})
}

func (p *testPod) Exec(ctx context.Context, _ provider.ContainerRef, command []string, streams provider.Streams) error {
	return p.run(ctx, command, streams)
}

func (p *testPod) Attach(ctx context.Context, _ provider.ContainerRef, streams provider.Streams) error {
	return p.run(ctx, nil, streams)
}

func (p *testPod) Dial(ctx context.Context, _ types.UID, port int32) (io.ReadWriteCloser, error) {
	if port == 0 {
		return nil, provider.ErrNotRunning
	}
	return new(net.Dialer).DialContext(ctx, "tcp", fmt.Sprint("127.0.0.1:", port))
}

func (p *testPod) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	return p.Dial(ctx, uid, port)
}

func (p *testPod) Stats(context.Context) (*stats.Summary, error) {
	return &stats.Summary{Pods: []stats.PodStats{{PodRef: stats.PodReference{UID: "pod-2"}}, {PodRef: stats.PodReference{UID: string(uid)}}}}, nil
}

func TestDocumentsTravelBothWays(t *testing.T) {
	pod := &testPod{manifests: make(chan *spool.Manifest, 1)}
	a := serveOn(t, listen(t))
	job, agent := a.connect(t, pod)

	large := manifestOf(uid, 3)
	large.Volumes = map[string]spool.Volume{"v": {Files: []provider.File{{Data: make([]byte, 3<<20)}}}}
	must(t, job.Send(t.Context(), large))
	equal(t, "the size of the file", len((<-pod.manifests).Volumes["v"].Files[0].Data), 3<<20)
	if job.Send(t.Context(), manifestOf("pod-2", 4)) == nil {
		t.Error("a job took another pod's manifest")
	}

	must(t, agent.Report(t.Context(), &spool.Report{Revision: 5}))
	equal(t, "reports at Report's return", len(a.reports), 1)
	fresh, err := agent.Refresh(t.Context())
	must(t, err)
	equal(t, "the refreshed revision", fresh.Revision, 7)
	equal(t, "that it has the agent's time", fresh.SentAt.IsZero(), false)

	summary, err := job.Stats(t.Context())
	must(t, err)
	equal(t, "the pods that the job may speak for", summary.Pods, []stats.PodStats{{PodRef: stats.PodReference{UID: string(uid)}}})
	fails(t, "another pod's log", job.Logs(t.Context(), provider.ContainerRef{Pod: "pod-2"}, provider.LogOptions{}, io.Discard), provider.ErrNotFound)

	// Neither a call of a later version nor one that is too large costs the link.
	fails(t, "a later job's call", tell(t.Context(), agent.session, "later", emptyRequest{}, 10), errors.ErrUnsupported)
	fails(t, "a later agent's call", tell(t.Context(), job.session, "later", emptyRequest{}, 10), errors.ErrUnsupported)
	huge := &spool.Report{Message: strings.Repeat("x", spool.MaxReportSize)}
	if err := tell(t.Context(), agent.session, callReport, huge, 2*spool.MaxReportSize); err == nil || !strings.Contains(err.Error(), "too large") {
		t.Errorf("a report past the limit: %v", err)
	}
	must(t, agent.Report(t.Context(), &spool.Report{Revision: 6}))
}

func TestExec(t *testing.T) {
	job, _ := linkTo(t, &testPod{run: func(_ context.Context, command []string, streams provider.Streams) error {
		if _, err := io.Copy(streams.Stdout, streams.Stdin); err != nil {
			return err
		}
		_, _ = fmt.Fprint(streams.Stderr, command, <-streams.Resize)
		return &provider.ExitError{Code: 3}
	}})
	// The input is larger than a channel's window, and the command than an SSH packet.
	input := make([]byte, 5<<20)
	_, _ = rand.Read(input)
	command := []string{"\xff", "", strings.Repeat("x", 300<<10)}
	sizes := make(chan provider.TerminalSize, 1)
	sizes <- provider.TerminalSize{Width: 80, Height: 24}
	var stdout, stderr bytes.Buffer
	err := job.Exec(t.Context(), mainContainer(), command, provider.Streams{Stdin: bytes.NewReader(input), Stdout: &stdout, Stderr: &stderr, TTY: true, Resize: sizes})
	if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != 3 {
		t.Errorf("got %v, want exit code 3", err)
	}
	equal(t, "stdout is the input", bytes.Equal(stdout.Bytes(), input), true)
	equal(t, "stderr", stderr.String(), fmt.Sprint(command, provider.TerminalSize{Width: 80, Height: 24}))
}

func TestErrorsKeepTheirKindAndWords(t *testing.T) {
	job, _ := linkTo(t, &testPod{run: func(_ context.Context, command []string, _ provider.Streams) error {
		if command[0] == "long" {
			return errors.New(strings.Repeat("\x00", 1<<20))
		}
		return fmt.Errorf("%s: %w", command[1], errorKinds()[command[0]])
	}})
	equal(t, "a long error's length", len(job.Exec(t.Context(), mainContainer(), []string{"long"}, provider.Streams{}).Error()), maxErrorSize)
	for kind, want := range errorKinds() {
		err := job.Exec(t.Context(), mainContainer(), []string{kind, "why"}, provider.Streams{})
		fails(t, kind, err, want)
		equal(t, kind, err.Error(), "why: "+want.Error())
	}
	err := job.Logs(t.Context(), provider.ContainerRef{Pod: uid, Name: "NotStarted"}, provider.LogOptions{TailLines: new(int64)}, io.Discard)
	equal(t, "with a tail of zero lines", err.Error(), "true: "+provider.ErrNotStarted.Error())
	_, err = job.Dial(t.Context(), uid, 0)
	fails(t, "dial", err, provider.ErrNotRunning)
}

func TestStalledStreamHoldsUpNoOtherAndCanBeCancelled(t *testing.T) {
	flooded, cancelled := make(chan struct{}), make(chan struct{})
	job, agent := linkTo(t, &testPod{run: func(ctx context.Context, _ []string, streams provider.Streams) error {
		if streams.Stdout == nil {
			return nil
		}
		_, _ = streams.Stdout.Write(make([]byte, 2<<20))
		close(flooded)
		_, _ = streams.Stdout.Write(make([]byte, 2<<20))
		<-ctx.Done()
		close(cancelled)
		return nil
	}})
	unread, stalled := io.Pipe()
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- job.Logs(ctx, mainContainer(), provider.LogOptions{}, stalled) }()
	<-flooded
	must(t, job.Attach(t.Context(), mainContainer(), provider.Streams{}))
	must(t, agent.Report(t.Context(), &spool.Report{}))
	cancel()
	<-cancelled // The job learns of it even while the client's write blocks.
	must(t, unread.Close())
	if <-ended == nil {
		t.Error("a cancelled log ended as a whole one")
	}
}

func TestPortForwardHalfCloses(t *testing.T) {
	job, agent := linkTo(t, &testPod{})
	server := listen(t)
	open := func() (client io.ReadWriteCloser, served net.Conn) {
		client, err := job.Dial(t.Context(), uid, int32(server.Addr().(*net.TCPAddr).Port))
		must(t, err)
		served, err = server.Accept()
		must(t, err)
		t.Cleanup(func() { _ = served.Close() })
		return client, served
	}
	passLast := func(from io.Writer, to io.Reader, text string) {
		_, err := io.WriteString(from, text)
		must(t, errors.Join(err, from.(interface{ CloseWrite() error }).CloseWrite()))
		got, err := io.ReadAll(to)
		must(t, err)
		equal(t, "what came before the end", string(got), text)
	}
	client, served := open()
	passLast(client, served, "question")
	passLast(served, client, "answer")
	client, served = open()
	passLast(served, client, "the pod ends first")
	passLast(client, served, "and still listens")

	client, served = open()
	must(t, client.Close())
	_, err := io.ReadAll(served)
	must(t, err)

	client, _ = open()
	agent.session.abort()
	_, err = io.ReadAll(client)
	fails(t, "a read on a broken link", err, ErrBroken)
}

func TestNewConnectionReplacesTheOldWhoseStreamsFail(t *testing.T) {
	var started sync.WaitGroup
	started.Add(2)
	stdinEnd := make(chan error, 1)
	pod := &testPod{run: func(ctx context.Context, _ []string, streams provider.Streams) error {
		started.Done()
		if streams.Stdin != nil {
			_, err := io.ReadAll(streams.Stdin)
			stdinEnd <- err
		}
		<-ctx.Done()
		return nil
	}}
	a := serveOn(t, listen(t))
	old, oldAgent := a.connect(t, pod)
	stdin, typed := io.Pipe()
	defer typed.Close()
	ended := make(chan error)
	go func() { ended <- old.Logs(t.Context(), mainContainer(), provider.LogOptions{}, io.Discard) }()
	go func() {
		ended <- old.Exec(t.Context(), mainContainer(), []string{"cat"}, provider.Streams{Stdin: stdin})
	}()
	started.Wait()

	job, _ := a.connect(t, pod)
	equal(t, "the old link has ended", isClosed(old.Done()), true)
	<-oldAgent.Done()
	fails(t, "a stream", <-ended, ErrBroken)
	fails(t, "a stream", <-ended, ErrBroken)
	fails(t, "the command's stdin", <-stdinEnd, ErrBroken)
	fails(t, "a later call", oldAgent.Report(t.Context(), &spool.Report{}), ErrBroken)
	_, err := job.Stats(t.Context())
	must(t, err)
}

func TestClosingLetsALogFinish(t *testing.T) {
	const size = 8 << 20
	started := make(chan struct{})
	job, agent := linkTo(t, &testPod{run: func(_ context.Context, _ []string, streams provider.Streams) error {
		close(started)
		_, err := streams.Stdout.Write(make([]byte, size))
		return err
	}})
	go func() {
		<-started
		job.Close()
		agent.Close()
	}()
	var log bytes.Buffer
	must(t, job.Logs(t.Context(), mainContainer(), provider.LogOptions{}, &log))
	equal(t, "bytes", log.Len(), size)
	<-job.Done()
}
