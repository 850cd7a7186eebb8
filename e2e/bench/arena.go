package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

// arena is a fresh control plane, with a watch on its nodes and pods.
type arena struct {
	*bench
	cluster               *controlplane.ControlPlane
	client                kubernetes.Interface
	nodeStates, podStates *tracker
	dir                   string
	// abort ends every wait, with a cause.
	abort   context.CancelCauseFunc
	lastPod int
}

// inArena calls body beside a control plane at ip, or on loopback if that is empty.
func (b *bench) inArena(ctx context.Context, ip string, body func(context.Context, *arena) error) (err error) {
	ctx, abort := context.WithCancelCause(ctx)
	a := &arena{bench: b, abort: abort}
	defer abort(nil)
	if a.dir, err = agent.TempDir("arena"); err != nil {
		return err
	}
	a.cluster, err = controlplane.Start(ctx, controlplane.Options{Tools: b.programs.controlPlane, Dir: filepath.Join(a.dir, "cluster"), IP: ip})
	if err != nil {
		return err
	}
	defer a.cluster.Stop()
	defer abort(nil) // The watches end before their server does.
	config, err := a.cluster.Config(controlplane.Admin())
	if err != nil {
		return err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	if a.client, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	if a.nodeStates, err = track(ctx, a.client, "nodes", abort); err != nil {
		return err
	}
	if a.podStates, err = track(ctx, a.client, "pods", abort); err != nil {
		return err
	}
	if err := body(ctx, a); err != nil {
		return err
	}
	return context.Cause(ctx)
}

// contender is a running implementation of one node, or of many.
type contender struct {
	name  string
	nodes []string
	// executables tell its own processes from the pods'.
	executables []string
	dir         string
	// log names its log, where several run one program at once.
	log string
	// stops are called last first.
	stops []func()
}

// newContender makes a contender's folder, with a kubeconfig for the user.
func (a *arena) newContender(name string, nodes []string, user controlplane.User, executables ...string) (*contender, error) {
	dir, err := os.MkdirTemp(a.dir, name)
	if err != nil {
		return nil, err
	}
	c := &contender{name: name, nodes: nodes, executables: executables, dir: dir}
	config, err := a.cluster.Config(user)
	if err != nil {
		return nil, err
	}
	return c, errors.Join(os.Chmod(dir, 0o711), controlplane.WriteKubeconfig(c.path("kubeconfig"), config))
}

func (c *contender) path(name string) string { return filepath.Join(c.dir, name) }

func (c *contender) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = c.dir
	cmd.Env = []string{"HOME=" + c.dir, "PATH=" + filepath.Dir(program) + string(filepath.ListSeparator) + os.Getenv("PATH")}
	return cmd
}

func (c *contender) stop() {
	for i := len(c.stops); i > 0; i-- {
		c.stops[i-1]()
	}
	c.stops = nil
}

// launch runs one of a contender's programs, and aborts the arena if it ends by itself.
func (a *arena) launch(c *contender, cmd *exec.Cmd) (*child.Process, error) {
	name := filepath.Base(cmd.Path)
	if c.log != "" {
		name = c.log
	}
	log := filepath.Join(a.out, name+".log")
	if err := os.RemoveAll(log); err != nil {
		return nil, err
	}
	process, err := child.Start(cmd, log)
	if err != nil {
		return nil, err
	}
	var stopped atomic.Bool
	go func() {
		if code := process.ExitCode(); !stopped.Load() {
			a.abort(fmt.Errorf("%s ended with code %d; its last output:\n%s", name, code, child.Tail(log, 20)))
		}
	}()
	c.stops = append(c.stops, func() {
		stopped.Store(true)
		process.Stop(5 * time.Second)
	})
	return process, nil
}

func (a *arena) awaitNodes(ctx context.Context, c *contender) error {
	ctx, cancel := context.WithTimeout(ctx, a.stepPatience)
	defer cancel()
	_, err := a.nodeStates.await(ctx, c.nodes, ready)
	return err
}

// statusWrites is the API server's count of requests to change a pod's status, failed ones included.
func (a *arena) statusWrites(ctx context.Context) (float64, error) {
	metrics, err := a.client.Discovery().RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
	if err != nil {
		return 0, err
	}
	series := regexp.MustCompile(`(?m)^apiserver_request_total\{.*,resource="pods",.*subresource="status",verb="(?:APPLY|PATCH|PUT)".* (\S+)$`)
	var total float64
	for _, match := range series.FindAllSubmatch(metrics, -1) {
		count, err := strconv.ParseFloat(string(match[1]), 64)
		if err != nil {
			return 0, err
		}
		total += count
	}
	return total, nil
}

func pause(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(length):
		return nil
	}
}
