package plugins

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open uses a path that is too long for a socket's address.
func open(t *testing.T) *Dir {
	t.Helper()
	d := Open(filepath.Join(t.TempDir(), strings.Repeat("k", 110)), slog.New(slog.DiscardHandler))
	t.Cleanup(d.Close)
	must(t, d.Problem())
	return d
}

func inBackground(t *testing.T, run func(context.Context) error) {
	t.Helper()
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
}

// registrar is a plugin's end of the protocol. With no kind, it never answers.
type registrar struct {
	registerapi.UnimplementedRegistrationServer
	kind, name string
	statuses   chan *registerapi.RegistrationStatus
}

func (r *registrar) GetInfo(ctx context.Context, _ *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	if r.kind == "" {
		<-ctx.Done()
	}
	return &registerapi.PluginInfo{Type: r.kind, Name: r.name}, ctx.Err()
}

func (r *registrar) NotifyRegistrationStatus(_ context.Context, status *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	select {
	case r.statuses <- status:
	default:
	}
	return &registerapi.RegistrationStatusResponse{}, nil
}

func announce(t *testing.T, socket, kind, name string) <-chan *registerapi.RegistrationStatus {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(socket), 0o700))
	listener, err := unixsocket.Listen(filepath.Split(socket))
	must(t, err)
	r := &registrar{kind: kind, name: name, statuses: make(chan *registerapi.RegistrationStatus, 8)}
	server := grpc.NewServer()
	registerapi.RegisterRegistrationServer(server, r)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return r.statuses
}

// handler refuses as many plugins as it is told to, and reports those that have gone.
type handler struct {
	refusals atomic.Int32
	gone     chan Plugin
}

func (h *handler) Serve(ctx context.Context, p Plugin, registered func()) error {
	if h.refusals.Add(-1) >= 0 {
		return errors.New("not yet")
	}
	registered()
	<-ctx.Done()
	h.gone <- p
	return nil
}

func watch(t *testing.T, d *Dir, refusals int32) *handler {
	t.Helper()
	h := &handler{gone: make(chan Plugin, 8)}
	h.refusals.Store(refusals)
	inBackground(t, func(ctx context.Context) error { return d.Watch(ctx, map[string]Handler{registerapi.CSIPlugin: h}) })
	return h
}

func expectStatus(t *testing.T, statuses <-chan *registerapi.RegistrationStatus, problem string) {
	t.Helper()
	if status := <-statuses; status.PluginRegistered != (problem == "") || status.Error != problem {
		t.Fatalf("the plugin was told %v, want the error %q", status, problem)
	}
}

func TestPluginsComeAndGoWithTheirSockets(t *testing.T) {
	d := open(t)
	early, late := d.Path(registryFolder, "early.sock"), d.Path(registryFolder, "vendor", "late.sock")
	announce(t, d.Path(registryFolder, "a-hung.sock"), "", "hung")
	statuses := announce(t, early, registerapi.CSIPlugin, "early")
	h := watch(t, d, 0)
	expectStatus(t, statuses, "")
	expectStatus(t, announce(t, late, registerapi.CSIPlugin, "late"), "")

	expectStatus(t, announce(t, early, registerapi.CSIPlugin, "restarted"), "")
	if gone := <-h.gone; gone.Name != "early" || gone.Endpoint != early {
		t.Errorf("a new socket ended %+v", gone)
	}
	must(t, os.RemoveAll(filepath.Dir(late)))
	if gone := <-h.gone; gone.Name != "late" {
		t.Errorf("a removed folder ended %+v", gone)
	}
}

func TestRefusedPluginIsToldWhyAndTriedAgain(t *testing.T) {
	d := open(t)
	watch(t, d, 1)
	statuses := announce(t, d.Path(registryFolder, "csi.sock"), registerapi.CSIPlugin, "csi")
	expectStatus(t, statuses, "not yet")
	expectStatus(t, statuses, "")
	expectStatus(t, announce(t, d.Path(registryFolder, "dra.sock"), registerapi.DRAPlugin, "dra"), `this node does not support plugins of type "DRAPlugin"`)
}

func TestServeAnswersOnTheSocketWhateverIsDeleted(t *testing.T) {
	d := open(t)
	watch(t, d, 0)
	inBackground(t, func(ctx context.Context) error {
		return d.Serve(ctx, "pod-resources/kubelet.sock", nil, func(s *grpc.Server) {
			registerapi.RegisterRegistrationServer(s, &registrar{kind: "test", name: "served"})
		})
	})
	socket := d.Path("pod-resources", kubeletSocket)
	expectAnswer := func() {
		t.Helper()
		conn, err := Dial("unix://" + socket)
		must(t, err)
		defer conn.Close()
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		info, err := registerapi.NewRegistrationClient(conn).GetInfo(ctx, &registerapi.InfoRequest{}, grpc.WaitForReady(true))
		if err != nil || info.Name != "served" {
			t.Fatalf("got %v, %v", info, err)
		}
	}
	expectAnswer()
	must(t, os.Remove(socket))
	expectAnswer()
	must(t, os.Rename(d.Path(), d.Path()+".old"))
	expectAnswer()
	expectStatus(t, announce(t, d.Path(registryFolder, "csi.sock"), registerapi.CSIPlugin, "csi"), "")
	_, err := os.Stat(d.Path("plugins"))
	must(t, err)
}

func TestFolderBelongsToOneNode(t *testing.T) {
	first := open(t)
	expectProblem := func(want string) {
		t.Helper()
		second := Open(first.Path(), first.log)
		defer second.Close()
		if err := second.Problem(); err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("got %v, want %q", err, want)
		}
		must(t, errors.Join(second.Watch(t.Context(), nil), second.Serve(t.Context(), "device-plugins/kubelet.sock", nil, nil), second.Reset()))
		_, err := os.Stat(first.Path("pods"))
		must(t, err)
	}
	expectProblem("another agent has it")
	first.Close()

	kubelet, err := unixsocket.Listen(first.Path("device-plugins"), kubeletSocket)
	must(t, err)
	expectProblem("a kubelet has it")

	must(t, kubelet.Close())
	next := Open(first.Path(), first.log)
	defer next.Close()
	must(t, next.Problem())
}

func TestResetKeepsWhatIsNotTheNodes(t *testing.T) {
	d := open(t)
	dead, err := unixsocket.Listen(d.Path("device-plugins"), kubeletSocket)
	must(t, err)
	data, live := d.Path("plugins", "data"), d.Path(registryFolder, "live.sock")
	announce(t, live, registerapi.CSIPlugin, "live")
	must(t, errors.Join(dead.Close(), os.WriteFile(data, nil, 0o600), d.Reset()))

	left, err := filepath.Glob(d.Path("*"))
	must(t, err)
	if len(left) != 2 || left[0] != filepath.Dir(data) || left[1] != filepath.Dir(live) {
		t.Errorf("left %q", left)
	}
}
