package supervisor

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/envfile"
)

const (
	// firstSyncTimeout is how long after Open probes and restarts wait for their pod's first
	// Sync, unless the host says whether one is to be expected.
	firstSyncTimeout = 5 * time.Second
	// offlineCheckPeriod is how often a pod that waits for its first Sync asks the host.
	offlineCheckPeriod = 500 * time.Millisecond
)

// offlineState is what plan must know of a pod that has had no Sync, and so has no inputs.
type offlineState struct {
	// inputsDueAt is when probes and restarts no longer wait for the first Sync, which may
	// show that the pod was deleted, or that its address has changed.
	inputsDueAt time.Time
	// retainsEnv says that the runtime is an EnvRetainer.
	retainsEnv bool
	// pastDeadline says that activeDeadlineSeconds has run out, or may have.
	pastDeadline bool
}

func (w *podWorker) offlineState() *offlineState {
	pod := w.checkpoint.Pod
	state := &offlineState{
		inputsDueAt:  w.inputsDueAt,
		retainsEnv:   w.runtime.envRetainer != nil,
		pastDeadline: pod.Spec.ActiveDeadlineSeconds != nil && !time.Now().Before(activeDeadline(pod)),
	}
	if w.supervisor.isOffline() {
		state.inputsDueAt = time.Time{}
	} else if w.supervisor.hostOffline != nil {
		state.inputsDueAt = w.checkpoint.now().Add(offlineCheckPeriod)
	}
	return state
}

func (s *Supervisor) isOffline() bool { return s.hostOffline != nil && s.hostOffline() }

// mustRepeat reports whether the container's next run is to be a repeat of its last. A pod may
// have inputs and yet be unable to use them in an outage, if an earlier agent read its Secrets.
func (w *podWorker) mustRepeat(ctr PodContainer) bool {
	if w.inputs == nil {
		return true
	}
	if !w.operations[opKey{opStart, ctr.Name}].inputUnread || !w.supervisor.isOffline() {
		return false
	}
	p := planner{planInput: planInput{checkpoint: w.checkpoint, offline: w.offlineState()}}
	return p.whyInputsNeeded(ctr) == ""
}

// logWaitForInputs says once why a pod with no inputs is held up, since its status reaches no API server.
func (w *podWorker) logWaitForInputs(status provider.Status) {
	// A static pod's first Sync needs no API server, and is about to come.
	if w.inputs != nil || w.waitLogged || podspec.IsStatic(w.checkpoint.Pod) {
		return
	}
	for _, c := range slices.Concat(status.InitContainers, status.Containers) {
		if waiting := c.State.Waiting; waiting != nil && waiting.Reason == reasonConfigError {
			w.log.Info("container cannot start yet", "container", c.Name, "reason", waiting.Message)
			w.waitLogged = true
			return
		}
	}
}

// activeDeadline is zero if the pod has none, or if its start time is unknown.
func activeDeadline(pod *v1.Pod) time.Time {
	if pod.Spec.ActiveDeadlineSeconds == nil || pod.Status.StartTime == nil {
		return time.Time{}
	}
	return pod.Status.StartTime.Add(seconds(*pod.Spec.ActiveDeadlineSeconds))
}

// whyInputsNeeded says why the container's next run cannot be a repeat of its last. It is
// empty if it can, or if the pod has its inputs.
func (p *planner) whyInputsNeeded(ctr PodContainer) string {
	last := p.checkpoint.current(ctr.Name)
	switch {
	case p.offline == nil:
		return ""
	case p.offline.pastDeadline:
		return "the pod may be past its activeDeadlineSeconds"
	case !p.sandboxReady():
		return "the pod needs a new sandbox"
	case p.checkpoint.anyLost() && !p.checkpoint.anyAlive():
		// This is a reboot too, on a host that keeps its boot ID, such as a container.
		return "the pod's containers were lost"
	case last == nil || last.Generation != p.checkpoint.Sandbox.Generation:
		return "the container has not run in this sandbox"
	case last.Image != ctr.Image || resized(ctr, last, v1.ResourceCPU) || resized(ctr, last, v1.ResourceMemory):
		return "the container has changed since its last run"
	case !p.offline.retainsEnv:
		return "the runtime keeps no container's environment"
	}
	return ""
}

// mayStart reports whether the container has what it takes from the cluster, or can do without.
func (p *planner) mayStart(ctr PodContainer) bool {
	return p.whyInputsNeeded(ctr) == "" && !p.awaitsFirstSync() && !p.renewingVolumes
}

func (p *planner) awaitsFirstSync() bool { return p.offline != nil && !p.due(p.offline.inputsDueAt) }

// Repeat describes a container's last run, for a restart that must do without the pod's inputs.
type Repeat struct {
	// ImageID is that of the last run. The new one must use the same image, whatever the pull policy.
	ImageID string
	env     provider.Env
}

// recoverEnv fills in the environment of the container's last run.
func (r *Repeat) recoverEnv(runtime EnvRetainer, c Container) error {
	args, environ, err := runtime.LastEnv(c)
	if err != nil {
		return ConfigError(fmt.Errorf("%s: the environment of the last run is lost: %w", waitingForInputs, err))
	}
	r.env.Command = args
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		r.env.Vars = append(r.env.Vars, provider.EnvVar{Name: name, Value: value})
	}
	r.env.VolumeMounts = expandSubPaths(c.Spec.VolumeMounts, r.env.Vars)
	// It is no longer known which variables came from Secrets, so any of them may have.
	words := slices.Concat(c.Spec.Command, c.Spec.Args)
	r.env.SecretCommand = len(words) > 0 && strings.Contains(words[0], "$(")
	r.env.SecretSubPath = slices.ContainsFunc(c.Spec.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.SubPathExpr != "" })
	return nil
}

// waitingForInputs begins the message of a container that cannot start before the first Sync.
const waitingForInputs = "waiting for the API server"

// Env returns the container's variables and its expanded command. The runtime's own
// variables come first: the pod can refer to them, and cannot change them.
func (r Request) Env(ctx context.Context, own ...provider.EnvVar) (provider.Env, error) {
	return r.EnvWithFiles(ctx, nil, own...)
}

// EnvWithFiles is Env for a runtime that accepts env.valueFrom.fileKeyRef.
func (r Request) EnvWithFiles(ctx context.Context, read envfile.Read, own ...provider.EnvVar) (provider.Env, error) {
	if r.Repeat != nil {
		env := r.Repeat.env
		env.Vars = slices.Concat(own, slices.DeleteFunc(slices.Clone(env.Vars), func(old provider.EnvVar) bool {
			return indexOfVar(own, old.Name) >= 0
		}))
		return env, nil
	}
	facts := provider.EnvFacts{PodIPs: r.PodIPs, Vars: own, Defaults: r.DefaultVars}
	if read != nil {
		facts.FileKey = envfile.New(r.Pod, read).Value
	}
	env, err := r.Inputs.Env(ctx, r.Spec, facts)
	if err != nil {
		return provider.Env{}, ConfigError(err)
	}
	return env, checkSubPaths(env.VolumeMounts, r.absentTokens)
}
