// Package shell is a provider for virtual-kubelet that knows nothing of vkubelet. It runs
// each container's command on the host, once, and keeps all its state in files, so that
// its pods outlive the agent. It is for tests only: nothing is isolated.
package shell

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/log"
	"github.com/virtual-kubelet/virtual-kubelet/node"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

const tick = 50 * time.Millisecond

// Config says where the provider keeps its files, and which sort of provider it is.
type Config struct {
	Dir string
	// Polled leaves out NotifyPods.
	Polled bool
	// DropsUID takes the UID off the pods that it is given.
	DropsUID bool
}

// Provider has one folder for each pod name.
type Provider struct {
	config  Config
	listers nodeutil.ProviderConfig

	mu     sync.Mutex
	notify func(*v1.Pod)
}

type notifier struct{ *Provider }

func (n notifier) NotifyPods(_ context.Context, notify func(*v1.Pod)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.notify = notify
}

// New is a nodeutil.NewProviderFunc.
func (c Config) New(listers nodeutil.ProviderConfig) (nodeutil.Provider, node.NodeProvider, error) {
	var err error
	if c.Dir, err = filepath.Abs(c.Dir); err != nil {
		return nil, nil, err
	}
	n := listers.Node
	n.Labels["example.com/backend"] = "shell"
	n.Annotations = map[string]string{"example.com/note": "from the provider"}
	n.Spec.Taints = []v1.Taint{{Key: "example.com/shell", Effect: v1.TaintEffectNoSchedule}}
	n.Status.Capacity = v1.ResourceList{v1.ResourceCPU: resource.MustParse("7"), "example.com/widget": resource.MustParse("2")}
	n.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue}}
	p := &Provider{config: c, listers: listers}
	if err := os.MkdirAll(c.Dir, 0o700); err != nil || c.Polled {
		return p, p, err
	}
	return notifier{p}, p, nil
}

// Ping implements node.NodeProvider.
func (p *Provider) Ping(context.Context) error {
	_, err := os.Stat(p.config.Dir)
	return err
}

// NotifyNodeStatus implements node.NodeProvider, and starts the provider's loop. The Node
// has the label example.com/idle while there is no pod.
func (p *Provider) NotifyNodeStatus(ctx context.Context, notify func(*v1.Node)) {
	const idle = "example.com/idle"
	n := p.listers.Node
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		p.mu.Lock()
		defer p.mu.Unlock()
		pods := p.loadAll()
		if _, wasIdle := n.Labels[idle]; wasIdle && len(pods) > 0 {
			delete(n.Labels, idle)
			notify(n)
		} else if !wasIdle && len(pods) == 0 {
			n.Labels[idle] = "true"
			notify(n)
		}
		for _, pod := range pods {
			if err := p.advance(pod); err != nil && ctx.Err() == nil {
				log.G(ctx).Error(err)
			}
		}
	}, tick)
}

func (p *Provider) path(namespace, name, file string) string {
	return filepath.Join(p.config.Dir, namespace+"_"+name, file)
}

func load(path string) (*v1.Pod, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, errdefs.AsNotFound(err)
	}
	pod := &v1.Pod{}
	return pod, errors.Join(err, json.Unmarshal(data, pod))
}

func (p *Provider) loadAll() (pods []*v1.Pod) {
	paths, _ := filepath.Glob(p.path("*", "*", "pod.json"))
	for _, path := range paths {
		if pod, err := load(path); err == nil {
			pods = append(pods, pod)
		}
	}
	return pods
}

func (p *Provider) save(pod *v1.Pod) error {
	if p.config.DropsUID {
		pod.UID = ""
	}
	path := p.path(pod.Namespace, pod.Name, "pod.json")
	data, err := json.Marshal(pod)
	return errors.Join(err, os.WriteFile(path+".new", data, 0o600), os.Rename(path+".new", path))
}

// number reads a file that holds a process ID or an exit code.
func number(path string) (int, bool) {
	text, _ := os.ReadFile(path)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return n, err == nil
}

// CreatePod writes the keys of each Secret volume into the pod's folder.
func (p *Provider) CreatePod(ctx context.Context, pod *v1.Pod) error {
	log.G(ctx).Infof("creating %s", pod.Name)
	if pod.Spec.Containers[0].Image == "invalid" {
		return errdefs.InvalidInput("no such image")
	}
	files := map[string][]byte{}
	for _, volume := range pod.Spec.Volumes {
		if volume.Secret != nil {
			secret, err := p.listers.Secrets.Secrets(pod.Namespace).Get(volume.Secret.SecretName)
			if err != nil {
				return err
			}
			maps.Copy(files, secret.Data)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := os.Mkdir(p.path(pod.Namespace, pod.Name, ""), 0o700); err != nil {
		return err
	}
	for name, data := range files {
		if err := os.WriteFile(p.path(pod.Namespace, pod.Name, name), data, 0o600); err != nil {
			return err
		}
	}
	return p.advance(pod)
}

// UpdatePod takes the labels.
func (p *Provider) UpdatePod(_ context.Context, pod *v1.Pod) error {
	return p.edit(pod, func(stored *v1.Pod) { stored.Labels = pod.Labels })
}

// DeletePod sends SIGTERM, and leaves the rest to the loop.
func (p *Provider) DeletePod(_ context.Context, pod *v1.Pod) error {
	return p.edit(pod, func(stored *v1.Pod) {
		if stored.DeletionTimestamp == nil {
			p.signal(stored, syscall.SIGTERM)
		}
		stored.DeletionTimestamp = pod.DeletionTimestamp
	})
}

func (p *Provider) edit(pod *v1.Pod, change func(*v1.Pod)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	stored, err := load(p.path(pod.Namespace, pod.Name, "pod.json"))
	if err != nil {
		return err
	}
	change(stored)
	return p.save(stored)
}

// GetPod implements nodeutil.Provider.
func (p *Provider) GetPod(_ context.Context, namespace, name string) (*v1.Pod, error) {
	return load(p.path(namespace, name, "pod.json"))
}

// GetPodStatus implements nodeutil.Provider.
func (p *Provider) GetPodStatus(ctx context.Context, namespace, name string) (*v1.PodStatus, error) {
	pod, err := p.GetPod(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	return &pod.Status, nil
}

// GetPods implements nodeutil.Provider.
func (p *Provider) GetPods(context.Context) ([]*v1.Pod, error) { return p.loadAll(), nil }

func (p *Provider) signal(pod *v1.Pod, signal syscall.Signal) {
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if pid, ok := number(p.path(pod.Namespace, pod.Name, c.Name+".pid")); ok && c.State.Running != nil {
			_ = syscall.Kill(pid, signal) // It may have just ended.
		}
	}
}

// advance starts what is due, brings the status up to date, and removes a deleted pod that has ended.
func (p *Provider) advance(pod *v1.Pod) error {
	before := pod.Status.DeepCopy()
	deleting := pod.DeletionTimestamp != nil
	if deleting && time.Now().After(pod.DeletionTimestamp.Time) {
		p.signal(pod, syscall.SIGKILL)
	}
	status := v1.PodStatus{Phase: v1.PodPending, PodIP: "192.0.2.7"}
	mayStart, running, failed := !deleting, false, false
	for i, spec := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		c, err := p.advanceContainer(pod, spec, mayStart)
		if err != nil {
			return err
		}
		exit := c.State.Terminated
		running = running || c.State.Running != nil
		failed = failed || c.State.Waiting != nil || exit != nil && exit.ExitCode != 0
		if i < len(pod.Spec.InitContainers) {
			mayStart = mayStart && exit != nil && exit.ExitCode == 0
			status.InitContainerStatuses = append(status.InitContainerStatuses, c)
			continue
		}
		status.ContainerStatuses = append(status.ContainerStatuses, c)
		if c.State.Running != nil {
			status.Phase = v1.PodRunning
		}
	}
	if !running && failed {
		status.Phase = v1.PodFailed
	} else if !running {
		status.Phase = v1.PodSucceeded
	}
	if pod.Status = status; !reflect.DeepEqual(before, &status) {
		if err := p.save(pod); err != nil {
			return err
		}
		if p.notify != nil {
			p.notify(pod)
		}
	}
	if deleting && !running {
		return os.RemoveAll(p.path(pod.Namespace, pod.Name, ""))
	}
	return nil
}

func (p *Provider) advanceContainer(pod *v1.Pod, spec v1.Container, mayStart bool) (v1.ContainerStatus, error) {
	c := v1.ContainerStatus{Name: spec.Name, Image: spec.Image, State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "PodInitializing"}}}
	for _, known := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if known.Name == spec.Name {
			c = *known.DeepCopy()
		}
	}
	base := p.path(pod.Namespace, pod.Name, spec.Name)
	if code, ended := number(base + ".exit"); ended && c.State.Running != nil {
		c.Ready = false
		c.State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: int32(code), StartedAt: c.State.Running.StartedAt, FinishedAt: metav1.Now()}}
	}
	if c.State.Waiting == nil || !mayStart {
		return c, nil
	}
	pid, err := start(base, spec)
	c.ContainerID = fmt.Sprint("shell://", pid)
	c.Ready = true
	c.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.Now()}}
	return c, err
}

// wrapper records the process ID and the exit code of the command in its arguments, and then
// ends whatever that left behind.
const wrapper = `mkfifo "$0.in"; "$@" <>"$0.in" >"$0.log" 2>&1 & echo $! >"$0.pid"; echo started; wait $!; echo $? >"$0.exit"; kill -9 0`

func start(base string, spec v1.Container) (pid int, err error) {
	command := slices.Concat(spec.Command, spec.Args)
	if len(command) == 0 {
		command = []string{"sleep", "3600"}
	}
	if err := os.WriteFile(base+".log", nil, 0o600); err != nil {
		return 0, err
	}
	cmd := exec.Command("sh", append([]string{"-c", wrapper, base}, command...)...)
	cmd.Dir = filepath.Dir(base)
	cmd.Env = environ(spec)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return 0, err
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	_, err = out.Read(make([]byte, 16))
	go func() { _ = cmd.Wait() }() // The wrapper kills itself.
	return cmd.Process.Pid, err
}

func environ(spec v1.Container) []string {
	env := []string{"PATH=/usr/bin:/bin"}
	for _, variable := range spec.Env {
		env = append(env, variable.Name+"="+variable.Value)
	}
	return env
}
