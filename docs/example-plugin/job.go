//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// localJob runs one pod. Its containers work in dir, where they find their files as
// configmaps/NAME/KEY, secrets/NAME/KEY and projected/VOLUME/PATH. It reads no mounts, so
// the agent should send objects whole: VKUBELET_PLUGIN_DIALECT=plain.
type localJob struct {
	pod     pod
	id, dir string
	done    chan struct{}

	// stop sends the containers SIGTERM, and kill SIGKILL.
	stopping, killing context.Context
	stop, kill        context.CancelFunc

	mu     sync.Mutex
	states map[string]containerState // by container name
}

func startJob(request createRequest) (*localJob, error) {
	dir, err := os.MkdirTemp("", "job-")
	if err != nil {
		return nil, err
	}
	j := &localJob{pod: request.Pod, id: filepath.Base(dir), dir: dir, done: make(chan struct{}), states: map[string]containerState{}}
	if err := j.prepare(request); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	j.stopping, j.stop = context.WithCancel(context.Background())
	j.killing, j.kill = context.WithCancel(context.Background())
	go j.run()
	return j, nil
}

func (j *localJob) prepare(request createRequest) error {
	root, err := os.OpenRoot(j.dir) // so that no file name can lead out of the folder
	if err != nil {
		return err
	}
	defer root.Close()
	write := func(content []byte, path ...string) {
		name := filepath.Join(path...)
		err = errors.Join(err, root.MkdirAll(filepath.Dir(name), 0o700), root.WriteFile(name, content, 0o600))
	}
	for _, c := range slices.Concat(j.pod.Spec.InitContainers, j.pod.Spec.Containers) {
		if len(c.Command) == 0 {
			return fmt.Errorf("container %s needs a command, because this plugin reads no images", c.Name)
		}
		j.states[c.Name] = containerState{Waiting: &struct{}{}}
		write(nil, c.Name+".log")
	}
	for _, files := range request.Container {
		for folder, maps := range map[string][]configMap{"configmaps": files.ConfigMaps, "projected": files.ProjectedVolumeMaps} {
			for _, m := range maps {
				for key, text := range m.Data {
					write([]byte(text), folder, m.Metadata.ownName(), key)
				}
				for key, content := range m.BinaryData {
					write(content, folder, m.Metadata.ownName(), key)
				}
			}
		}
		for _, s := range files.Secrets {
			for key, content := range s.Data {
				write(content, "secrets", s.Metadata.ownName(), key)
			}
		}
	}
	return err
}

func (j *localJob) run() {
	defer close(j.done)
	for _, c := range j.pod.Spec.InitContainers {
		if j.runContainer(c) != 0 || j.stopping.Err() != nil {
			return
		}
	}
	var all sync.WaitGroup
	for _, c := range j.pod.Spec.Containers {
		all.Go(func() { j.runContainer(c) })
	}
	all.Wait()
}

func (j *localJob) runContainer(c container) int {
	end := &terminated{StartedAt: time.Now()}
	j.setState(c.Name, containerState{Running: &running{end.StartedAt}})
	var err error
	if end.ExitCode, err = j.execute(c); err != nil {
		end.ExitCode, end.Message = 128, err.Error()
	}
	end.FinishedAt = time.Now()
	j.setState(c.Name, containerState{Terminated: end})
	return end.ExitCode
}

func (j *localJob) execute(c container) (int, error) {
	output, err := os.OpenFile(filepath.Join(j.dir, c.Name+".log"), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return 0, err
	}
	defer output.Close()
	cmd := exec.CommandContext(j.killing, c.Command[0], slices.Concat(c.Command[1:], c.Args)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = j.dir, output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	for _, variable := range c.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value)
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	defer context.AfterFunc(j.stopping, func() { _ = cmd.Process.Signal(syscall.SIGTERM) })()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // whatever the command left behind
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

// cancel sends SIGTERM, and SIGKILL after grace. It returns once nothing of the job is left.
func (j *localJob) cancel(grace time.Duration) error {
	j.stop()
	defer time.AfterFunc(grace, j.kill).Stop()
	<-j.done
	return os.RemoveAll(j.dir)
}

func (j *localJob) setState(name string, s containerState) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.states[name] = s
}

func (j *localJob) state(name string) containerState {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.states[name]
}

func (j *localJob) status() podStatus {
	j.mu.Lock()
	defer j.mu.Unlock()
	statuses := func(containers []container) []containerStatus {
		list := []containerStatus{}
		for _, c := range containers {
			list = append(list, containerStatus{Name: c.Name, Ready: j.states[c.Name].Running != nil, State: j.states[c.Name]})
		}
		return list
	}
	meta, spec := j.pod.Metadata, j.pod.Spec
	return podStatus{meta.Name, meta.Namespace, meta.UID, j.id, statuses(spec.InitContainers), statuses(spec.Containers)}
}
