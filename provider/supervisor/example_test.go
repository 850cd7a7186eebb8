package supervisor_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// execRuntime runs each container's command as a child of this program.
type execRuntime struct {
	mu     sync.Mutex
	states map[string]supervisor.State
	exited chan string
}

func newExecRuntime() *execRuntime {
	return &execRuntime{states: map[string]supervisor.State{}, exited: make(chan string)}
}

func (r *execRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	env, err := request.Env(ctx)
	if err != nil {
		return supervisor.Launch{}, err
	}
	args := slices.Concat(env.Command, env.Args)
	if len(args) == 0 {
		return supervisor.Launch{}, supervisor.ConfigError(fmt.Errorf("container %s has no command", request.Spec.Name))
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env, cmd.SysProcAttr = env.Environ(), &syscall.SysProcAttr{Setpgid: true}
	return supervisor.Launch{Start: func(context.Context) error { return r.start(cmd, request) }}, nil
}

func (r *execRuntime) start(cmd *exec.Cmd, request supervisor.Request) error {
	output, err := request.OpenLog()
	if err != nil {
		return err
	}
	cmd.Stdout, cmd.Stderr = output.Stdout, output.Stderr
	if err := cmd.Start(); err != nil {
		r.set(request.ID, supervisor.State{Phase: supervisor.Exited, StartError: err.Error()})
		return output.Close()
	}
	r.set(request.ID, supervisor.State{Phase: supervisor.Running, PID: cmd.Process.Pid})
	go func() {
		_ = cmd.Wait()
		_ = output.Close()
		code := cmd.ProcessState.ExitCode()
		if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
			code = 128 + int(status.Signal())
		}
		r.set(request.ID, supervisor.State{Phase: supervisor.Exited, ExitCode: code})
		r.exited <- request.ID
	}()
	return nil
}

func (r *execRuntime) set(id string, state supervisor.State) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.states[id] = state
}

func (r *execRuntime) Inspect(_ context.Context, id string) (supervisor.State, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.states[id], nil
}

func (r *execRuntime) Signal(_ context.Context, id string, signal syscall.Signal) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if state := r.states[id]; state.Phase == supervisor.Running {
		_ = syscall.Kill(-state.PID, signal) // The group may have just exited.
	}
	return nil
}

func (r *execRuntime) Watch(ctx context.Context, changed func(id string)) error {
	for {
		select {
		case id := <-r.exited:
			changed(id)
		case <-ctx.Done():
			return nil
		}
	}
}

func (r *execRuntime) Forget(_ context.Context, id string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.states, id)
	return nil
}

// This program runs one pod to its end with no agent, no API server and no keeper, as a
// batch job would. Its runtime is built on os/exec.
func Example() {
	dir, err := os.MkdirTemp("", "supervisor")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pods, err := supervisor.Open(ctx, provider.Host{StateDir: dir}, supervisor.Config{
		Name:    "exec",
		Runtime: newExecRuntime(),
		OnStatus: func(pod *v1.Pod, status provider.Status) {
			if status.Finished() {
				fmt.Println("pod", pod.Name, "is", status.Phase)
				stop()
			}
		},
	})
	if err != nil {
		log.Panic(err)
	}

	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "hello", UID: "1234"},
		Spec: v1.PodSpec{
			RestartPolicy:  v1.RestartPolicyOnFailure,
			InitContainers: []v1.Container{{Name: "init", Command: []string{"true"}}},
			Containers: []v1.Container{{
				Name: "main", Command: []string{"echo", "hello, $(WHO)"}, Env: []v1.EnvVar{{Name: "WHO", Value: "world"}},
			}},
		},
	}
	if _, err := pods.Sync(ctx, pod, supervisor.NoCluster{}); err != nil {
		log.Panic(err)
	}
	if err := pods.Run(ctx); err != nil {
		log.Panic(err)
	}
	if err := pods.Logs(context.Background(), provider.ContainerRef{Pod: pod.UID, Name: "main"}, provider.LogOptions{}, os.Stdout); err != nil {
		log.Panic(err)
	}
	// Output:
	// pod hello is Succeeded
	// hello, world
}
