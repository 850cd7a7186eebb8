package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/agent"
)

// Pods and their test talk through files in a scratch folder. Every script has these
// shell functions for it.
const prelude = `
await() { until [ -e "$SCRATCH/$1" ]; do sleep 0.2; done; }
note() (umask 0; echo "$2" >>"$SCRATCH/$1")
idle() { while :; do sleep 600 & wait; done; }
`

// idle runs until it is signalled.
const idle = "exec sleep 3600"

// shell is a command that runs the script as written, safe from $(VAR) expansion.
func shell(script string) []string {
	return []string{"/bin/sh", "-c", strings.ReplaceAll(prelude+script, "$", "$$")}
}

// hook runs a script in a container. Hooks' commands are not expanded.
func hook(script string) *v1.LifecycleHandler {
	return &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"/bin/sh", "-c", prelude + script}}}
}

func (n *node) container(name, script string) v1.Container {
	return v1.Container{
		Name: name, Image: "none", Command: shell(script),
		Env: []v1.EnvVar{{Name: "SCRATCH", Value: n.scratch("")}},
	}
}

func (n *node) sidecar(name, script string) v1.Container {
	container := n.container(name, script)
	container.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return container
}

// pod is bound to the node, and runs the script once in a container called main.
// Its grace period outlasts every wait, so a test cannot pass by sitting it out.
func (n *node) pod(name, script string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: named(name),
		Spec: v1.PodSpec{
			NodeName:                      n.Name,
			RestartPolicy:                 v1.RestartPolicyNever,
			TerminationGracePeriodSeconds: new(int64(3600)),
			Containers:                    []v1.Container{n.container("main", script)},
		},
	}
}

func mainOf(pod *v1.Pod) *v1.Container { return &pod.Spec.Containers[0] }

// mount gives every container of the pod a volume, at /<name>.
func mount(pod *v1.Pod, name string, source v1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

func (n *node) create(pod *v1.Pod) *v1.Pod {
	n.t.Helper()
	created, err := n.pods.Create(n.t.Context(), pod, metav1.CreateOptions{})
	check(n.t, err)
	return created
}

// run creates the pod and waits until it is Ready.
func (n *node) run(pod *v1.Pod) *v1.Pod {
	n.t.Helper()
	return n.await(n.create(pod), "be Ready", ready)
}

// output runs the pod to success, and returns what its main container wrote.
func (n *node) output(pod *v1.Pod) string {
	n.t.Helper()
	pod = n.await(n.create(pod), "finish", finished)
	if pod.Status.Phase != v1.PodSucceeded {
		n.t.Fatalf("pod %s is %s: %s\n%s", pod.Name, pod.Status.Phase, pod.Status.Message, n.logs(pod))
	}
	return n.logs(pod)
}

func (n *node) get(pod *v1.Pod) *v1.Pod {
	n.t.Helper()
	current, err := n.pods.Get(n.t.Context(), pod.Name, metav1.GetOptions{})
	check(n.t, err)
	return current
}

func (n *node) patch(pod *v1.Pod, patch string, subresource ...string) *v1.Pod {
	n.t.Helper()
	patched, err := n.pods.Patch(n.t.Context(), pod.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	check(n.t, err)
	return patched
}

func (n *node) delete(pod *v1.Pod) {
	n.t.Helper()
	check(n.t, n.pods.Delete(n.t.Context(), pod.Name, metav1.DeleteOptions{}))
}

// deleteWithin overrides the grace period. Zero removes the object at once.
func (n *node) deleteWithin(pod *v1.Pod, seconds int64) {
	n.t.Helper()
	check(n.t, n.pods.Delete(n.t.Context(), pod.Name, *metav1.NewDeleteOptions(seconds)))
}

// await waits until the pod meets the condition, and fails at once if it no longer can.
func (n *node) await(pod *v1.Pod, what string, condition func(*v1.Pod) bool) *v1.Pod {
	n.t.Helper()
	what = fmt.Sprintf("pod %s to %s", pod.Name, what)
	last := n.podHistory.await(n.t, what, func(v version[*v1.Pod]) bool {
		return v.object.UID == pod.UID && (condition(v.object) || finished(v.object) || v.gone)
	})
	if !condition(last) {
		n.t.Fatalf("waited for %s, but it ended as %s", what, last.Status.Phase)
	}
	return last
}

// awaitGone returns the pod as it was when it left the API server.
func (n *node) awaitGone(pod *v1.Pod) *v1.Pod {
	n.t.Helper()
	return n.podHistory.await(n.t, "pod "+pod.Name+" to go", func(v version[*v1.Pod]) bool { return v.object.UID == pod.UID && v.gone })
}

func (n *node) awaitEvent(pod *v1.Pod, reason string) *v1.Event {
	n.t.Helper()
	return n.events.await(n.t, "a "+reason+" event of pod "+pod.Name, func(v version[*v1.Event]) bool {
		return v.object.InvolvedObject.UID == pod.UID && v.object.Reason == reason
	})
}

func (n *node) logs(pod *v1.Pod) string {
	n.t.Helper()
	logs, err := n.pods.GetLogs(pod.Name, &v1.PodLogOptions{Container: "main"}).DoRaw(n.t.Context())
	if err != nil {
		n.t.Fatalf("the logs of pod %s: %v: %s", pod.Name, err, logs)
	}
	return string(logs)
}

func (n *node) awaitLogs(pod *v1.Pod, part string) (logs string) {
	n.t.Helper()
	eventually(n.t, "the logs of pod "+pod.Name, func(context.Context) error {
		if logs = n.logs(pod); !strings.Contains(logs, part) {
			return fmt.Errorf("no %q in %q", part, logs)
		}
		return nil
	})
	return logs
}

func (n *node) scratch(name string) string { return filepath.Join(n.Dir, "scratch", name) }

// release ends the scripts' `await name`.
func (n *node) release(name string) {
	n.t.Helper()
	check(n.t, os.WriteFile(n.scratch(name), nil, 0o644))
}

// notes waits for count calls of the scripts' `note name word`, and returns all the words.
func (n *node) notes(name string, count int) (words []string) {
	n.t.Helper()
	eventually(n.t, fmt.Sprintf("%d notes in %s", count, name), func(context.Context) error {
		text, err := os.ReadFile(n.scratch(name))
		if words = strings.Fields(string(text)); err == nil && len(words) < count {
			return fmt.Errorf("only %q", words)
		}
		return err
	})
	return words
}

// pid returns what a script gave to `note name $$`.
func (n *node) pid(name string) int32 {
	n.t.Helper()
	pid, err := strconv.ParseInt(n.notes(name, 1)[0], 10, 32)
	check(n.t, err)
	return int32(pid)
}

func (n *node) awaitDeath(pid int32) {
	n.t.Helper()
	eventually(n.t, "a process to end", func(context.Context) error {
		if agent.Alive(pid) {
			return fmt.Errorf("process %d is alive", pid)
		}
		return nil
	})
}

func podCondition(pod *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.PodCondition{}
}

func statusOf(pod *v1.Pod, container string) v1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return v1.ContainerStatus{}
}

// ending describes a terminated state as "<reason> <exit code>".
func ending(state v1.ContainerState) string {
	if state.Terminated == nil {
		return "not terminated"
	}
	return fmt.Sprint(state.Terminated.Reason, " ", state.Terminated.ExitCode)
}

func ready(pod *v1.Pod) bool     { return podCondition(pod, v1.PodReady).Status == v1.ConditionTrue }
func notReady(pod *v1.Pod) bool  { return podCondition(pod, v1.PodReady).Status == v1.ConditionFalse }
func restarted(pod *v1.Pod) bool { return statusOf(pod, "main").RestartCount > 0 }

func finished(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
}

func running(container string) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool { return statusOf(pod, container).State.Running != nil }
}

func waiting(reason string) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool {
		state := statusOf(pod, "main").State.Waiting
		return state != nil && state.Reason == reason
	}
}
