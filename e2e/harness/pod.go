package harness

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
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Pods and their test talk through files in a scratch folder. Every script has these
// shell functions for it.
const prelude = `
await() { until [ -e "$SCRATCH/$1" ]; do sleep 0.2; done; }
note() (umask 0; echo "$2" >>"$SCRATCH/$1")
idle() { while :; do sleep 600 & wait; done; }
`

// Idle runs until it is signalled.
const Idle = "exec sleep 3600"

// Shell is a command that runs the script as written, safe from $(VAR) expansion.
func Shell(script string) []string {
	return []string{"/bin/sh", "-c", strings.ReplaceAll(prelude+script, "$", "$$")}
}

// Hook runs a script in a container. Hooks' commands are not expanded.
func Hook(script string) *v1.LifecycleHandler {
	return &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"/bin/sh", "-c", prelude + script}}}
}

func (n *Node) Container(name, script string) v1.Container {
	return v1.Container{
		Name: name, Image: "none", Command: Shell(script),
		Env: []v1.EnvVar{{Name: "SCRATCH", Value: n.Scratch("")}},
	}
}

func (n *Node) Sidecar(name, script string) v1.Container {
	container := n.Container(name, script)
	container.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return container
}

// Pod is bound to the node, and runs the script once in a container called main.
// Its grace period outlasts every wait, so a test cannot pass by sitting it out.
func (n *Node) Pod(name, script string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: Named(name),
		Spec: v1.PodSpec{
			NodeName:                      n.Name,
			RestartPolicy:                 v1.RestartPolicyNever,
			TerminationGracePeriodSeconds: new(int64(3600)),
			Containers:                    []v1.Container{n.Container("main", script)},
		},
	}
}

func MainOf(pod *v1.Pod) *v1.Container { return &pod.Spec.Containers[0] }

// Mount gives every container of the pod a volume, at /<name>.
func Mount(pod *v1.Pod, name string, source v1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

func (n *Node) Create(pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	created, err := n.Pods.Create(n.T.Context(), pod, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	return created
}

// Run creates the pod and waits until it is Ready.
func (n *Node) Run(pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	return n.Await(n.Create(pod), "be Ready", Ready)
}

// Output runs the pod to success, and returns what its main container wrote.
func (n *Node) Output(pod *v1.Pod) string {
	n.T.Helper()
	pod = n.Await(n.Create(pod), "finish", Finished)
	if pod.Status.Phase != v1.PodSucceeded {
		n.T.Fatalf("pod %s is %s: %s\n%s", pod.Name, pod.Status.Phase, pod.Status.Message, n.Logs(pod))
	}
	return n.Logs(pod)
}

func (n *Node) Get(pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	current, err := n.Pods.Get(n.T.Context(), pod.Name, metav1.GetOptions{})
	expect.NoError(n.T, err)
	return current
}

func (n *Node) Patch(pod *v1.Pod, patch string, subresource ...string) *v1.Pod {
	n.T.Helper()
	patched, err := n.Pods.Patch(n.T.Context(), pod.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	expect.NoError(n.T, err)
	return patched
}

func (n *Node) Delete(pod *v1.Pod) {
	n.T.Helper()
	expect.NoError(n.T, n.Pods.Delete(n.T.Context(), pod.Name, metav1.DeleteOptions{}))
}

// DeleteWithin overrides the grace period. Zero removes the object at once.
func (n *Node) DeleteWithin(pod *v1.Pod, seconds int64) {
	n.T.Helper()
	expect.NoError(n.T, n.Pods.Delete(n.T.Context(), pod.Name, *metav1.NewDeleteOptions(seconds)))
}

// Await waits until the pod meets the condition, and fails at once if it no longer can.
func (n *Node) Await(pod *v1.Pod, what string, condition func(*v1.Pod) bool) *v1.Pod {
	n.T.Helper()
	what = fmt.Sprintf("pod %s to %s", pod.Name, what)
	last := n.PodHistory.Await(n.T, what, func(v Version[*v1.Pod]) bool {
		return v.Object.UID == pod.UID && (condition(v.Object) || Finished(v.Object) || v.Gone)
	})
	if !condition(last) {
		n.T.Fatalf("waited for %s, but it ended as %s", what, last.Status.Phase)
	}
	return last
}

// AwaitGone returns the pod as it was when it left the API server.
func (n *Node) AwaitGone(pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	return n.PodHistory.Await(n.T, "pod "+pod.Name+" to go", func(v Version[*v1.Pod]) bool { return v.Object.UID == pod.UID && v.Gone })
}

func (n *Node) AwaitEvent(pod *v1.Pod, reason string) *v1.Event {
	n.T.Helper()
	return n.Events.Await(n.T, "a "+reason+" event of pod "+pod.Name, func(v Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == pod.UID && v.Object.Reason == reason
	})
}

func (n *Node) Logs(pod *v1.Pod) string {
	n.T.Helper()
	logs, err := n.Pods.GetLogs(pod.Name, &v1.PodLogOptions{Container: "main"}).DoRaw(n.T.Context())
	if err != nil {
		n.T.Fatalf("the logs of pod %s: %v: %s", pod.Name, err, logs)
	}
	return string(logs)
}

func (n *Node) AwaitLogs(pod *v1.Pod, part string) (logs string) {
	n.T.Helper()
	expect.Eventually(n.T, "the logs of pod "+pod.Name, func(context.Context) error {
		if logs = n.Logs(pod); !strings.Contains(logs, part) {
			return fmt.Errorf("no %q in %q", part, logs)
		}
		return nil
	})
	return logs
}

func (n *Node) Scratch(name string) string { return filepath.Join(n.scratch, name) }

// Release ends the scripts' `await name`.
func (n *Node) Release(name string) {
	n.T.Helper()
	expect.NoError(n.T, os.WriteFile(n.Scratch(name), nil, 0o644))
}

// Notes waits for count calls of the scripts' `note name word`, and returns all the words.
func (n *Node) Notes(name string, count int) (words []string) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprintf("%d notes in %s", count, name), func(context.Context) error {
		text, err := os.ReadFile(n.Scratch(name))
		if words = strings.Fields(string(text)); err == nil && len(words) < count {
			return fmt.Errorf("only %q", words)
		}
		return err
	})
	return words
}

// PID returns what a script gave to `note name $$`.
func (n *Node) PID(name string) int32 {
	n.T.Helper()
	pid, err := strconv.ParseInt(n.Notes(name, 1)[0], 10, 32)
	expect.NoError(n.T, err)
	return int32(pid)
}

func (n *Node) AwaitDeath(pid int32) {
	n.T.Helper()
	expect.Eventually(n.T, "a process to end", func(context.Context) error {
		if agent.Alive(pid) {
			return fmt.Errorf("process %d is alive", pid)
		}
		return nil
	})
}

func PodCondition(pod *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.PodCondition{}
}

func StatusOf(pod *v1.Pod, container string) v1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return v1.ContainerStatus{}
}

// Ending describes a terminated state as "<reason> <exit code>".
func Ending(state v1.ContainerState) string {
	if state.Terminated == nil {
		return "not terminated"
	}
	return fmt.Sprint(state.Terminated.Reason, " ", state.Terminated.ExitCode)
}

func Ready(pod *v1.Pod) bool     { return PodCondition(pod, v1.PodReady).Status == v1.ConditionTrue }
func NotReady(pod *v1.Pod) bool  { return PodCondition(pod, v1.PodReady).Status == v1.ConditionFalse }
func Restarted(pod *v1.Pod) bool { return StatusOf(pod, "main").RestartCount > 0 }

func Finished(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
}

func Running(container string) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool { return StatusOf(pod, container).State.Running != nil }
}

func Waiting(reason string) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool {
		state := StatusOf(pod, "main").State.Waiting
		return state != nil && state.Reason == reason
	}
}
