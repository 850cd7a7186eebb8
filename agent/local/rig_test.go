package local

import (
	"context"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

// backend has the optional interfaces that the commands use, and does what the test says.
type backend struct {
	provider.Provider
	logs    func(provider.ContainerRef, provider.LogOptions, io.Writer) error
	exec    func(context.Context, []string, provider.Streams) error
	imports func(context.Context, io.Reader, provider.ImportOptions) ([]provider.Image, error)
}

func (b backend) Logs(_ context.Context, c provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	return b.logs(c, opts, w)
}

func (b backend) Exec(ctx context.Context, _ provider.ContainerRef, command []string, s provider.Streams) error {
	return b.exec(ctx, command, s)
}

func (backend) Images(context.Context) ([]provider.Image, error) {
	return []provider.Image{
		{ID: "sha256:0123456789abcdef", RepoTags: []string{"example.com/web:1", "example.com/web:2"}, SizeBytes: 3 << 19, Imported: true, Pods: []string{"shop/web"}},
		{ID: "sha256:fedcba9876543210", RepoDigests: []string{"example.com/db@sha256:aa"}, SizeBytes: 12},
	}, nil
}

func (b backend) ImportImages(ctx context.Context, archive io.Reader, opts provider.ImportOptions) ([]provider.Image, error) {
	return b.imports(ctx, archive, opts)
}

func (backend) RemoveImage(_ context.Context, name string) (provider.RemovedImage, error) {
	if name != "example.com/web:1" {
		return provider.RemovedImage{}, provider.ErrImageNotFound
	}
	return provider.RemovedImage{Names: []string{name}, ID: "sha256:0123456789abcdef", FreedBytes: 2048}, nil
}

type podList []*v1.Pod

func (l podList) Pods() []*v1.Pod { return l }

func (l podList) Pod(namespace, name string) (*v1.Pod, bool) {
	if i := slices.IndexFunc(l, func(pod *v1.Pod) bool { return pod.Namespace == namespace && pod.Name == name }); i >= 0 {
		return l[i], true
	}
	return nil, false
}

// somePods has a name in two namespaces, pods with several containers, and one that is held back.
func somePods() podList {
	pod := func(namespace, name string, containers ...string) *v1.Pod {
		pod := &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: namespace, Name: name, UID: types.UID(namespace + "-" + name), Labels: map[string]string{"app": name},
				CreationTimestamp: metav1.NewTime(time.Now().Add(-100 * time.Hour)),
			},
			Status: v1.PodStatus{Phase: v1.PodRunning},
		}
		for _, container := range containers {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: container})
		}
		return pod
	}
	web, db, held := pod("shop", "web", "app", "proxy"), pod("shop", "db", "backup", "main"), pod("lab", "held", "main")
	web.Spec.InitContainers = []v1.Container{{Name: "setup"}}
	db.Annotations = map[string]string{defaultContainerAnnotation: "main"}
	held.Status = v1.PodStatus{Phase: v1.PodPending, Reason: "Held", Message: "it needs\na Secret"}
	waiting := pod("lab", "db", "main")
	waiting.Status.ContainerStatuses = []v1.ContainerStatus{{
		Name: "main", State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "NoImage", Message: "no such image"}},
	}}
	return podList{web, db, held, waiting}
}

// agent serves a real socket.
type agent struct {
	*testing.T
	stateDir string
	stop     func()
}

// startAgent takes a nil provider for one that is not open.
func startAgent(t *testing.T, p provider.Provider, pods podList) *agent {
	t.Helper()
	a := &agent{T: t, stateDir: t.TempDir()}
	listener, err := httpapi.ListenLocal(a.stateDir)
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	images, _ := p.(provider.ImageStore)
	go func() {
		served <- httpapi.ServeLocal(ctx, listener, httpapi.LocalOptions{
			Pods: pods, Provider: func() provider.Provider { return p }, Images: images, Log: slog.New(slog.DiscardHandler),
		})
	}()
	a.stop = sync.OnceFunc(func() {
		cancel()
		must(t, <-served)
	})
	t.Cleanup(a.stop)
	return a
}

type outcome struct {
	code           int
	stdout, stderr string
}

func (a *agent) session(stdin *os.File, stdout, stderr io.Writer) *Session {
	return &Session{Program: "vk", Stdin: stdin, Stdout: stdout, Stderr: stderr, StateDir: func() (string, error) { return a.stateDir, nil }}
}

func (a *agent) runIn(ctx context.Context, s *Session, line string) int {
	words := strings.Fields(line)
	i := slices.IndexFunc(Commands(), func(c Command) bool { return c.Name == words[0] })
	return Commands()[i].Run(ctx, s, words[1:])
}

func (a *agent) run(line string, stdin *os.File) outcome {
	var stdout, stderr strings.Builder
	code := a.runIn(a.Context(), a.session(stdin, &stdout, &stderr), line)
	return outcome{code, stdout.String(), stderr.String()}
}

// expect wants the exit code and standard output as given, and the text somewhere in standard error.
func (a *agent) expect(cases map[string]outcome) {
	a.Helper()
	for line, want := range cases {
		got := a.run(line, nil)
		if got.code != want.code || got.stdout != want.stdout || !strings.Contains(got.stderr, want.stderr) || want.stderr == "" && got.stderr != "" {
			a.Errorf("%s:\n got %#v\nwant %#v", line, got, want)
		}
	}
}

// pipe returns a standard input, which stays open until the test closes its other end.
func pipe(t *testing.T) (r, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
