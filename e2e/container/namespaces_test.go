package container

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const showNamespaces = `for kind in net ipc uts pid mnt; do readlink /proc/self/ns/$kind; done`

// common names the kinds of namespace that two outputs of showNamespaces share.
func common(a, b string) string {
	var kinds []string
	for namespace := range strings.FieldsSeq(a) {
		if strings.Contains(b, namespace) {
			kinds = append(kinds, strings.Split(namespace, ":")[0])
		}
	}
	return strings.Join(kinds, " ")
}

func nodeNamespaces(t *testing.T) (all string) {
	t.Helper()
	for _, kind := range []string{"net", "ipc", "uts", "pid", "mnt"} {
		namespace, err := os.Readlink("/proc/self/ns/" + kind)
		expect.NoError(t, err)
		all += namespace + "\n"
	}
	return all
}

func podNamespaces(t *testing.T, n node) {
	pod := n.pod("echo shared >/dev/shm/file; echo $$; " + idle)
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("other", idle))
	pod = n.Run(pod)
	expect.Equal(t, "PID", n.AwaitLogs(pod, "\n"), "1\n")
	main := n.exec(pod, showNamespaces)
	other := n.Kubectl("exec", pod.Name, "--container=other", "--", "sh", "-c", showNamespaces+"; cat /dev/shm/file")
	expect.Equal(t, "shared within the pod", common(main, other), "net ipc uts")
	expect.Contains(t, "/dev/shm", other, "shared")
	expect.Equal(t, "shared with the node", common(main, nodeNamespaces(t)), "")
}

func hostNamespaces(t *testing.T, n node) {
	for want, change := range map[string]func(*v1.PodSpec){
		"net uts": func(spec *v1.PodSpec) { spec.HostNetwork = true },
		"ipc":     func(spec *v1.PodSpec) { spec.HostIPC = true },
		"pid":     func(spec *v1.PodSpec) { spec.HostPID = true },
	} {
		pod := n.pod(showNamespaces)
		change(&pod.Spec)
		expect.Equal(t, "shared with the node", common(n.Output(pod), nodeNamespaces(t)), want)
	}
}

func sharedProcesses(t *testing.T, n node) {
	pod := n.pod(`until killall sleep 2>/dev/null; do usleep 50000; done; [ $$ != 1 ] && echo signalled`)
	pod.Spec.ShareProcessNamespace = new(true)
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("other", "sleep 600; echo woken"))
	n.prints(pod, "signalled")
	expect.Contains(t, "the other's logs", n.Kubectl("logs", pod.Name, "other"), "woken")
}

func debug(t *testing.T, n node) {
	pod := n.Run(n.pod("echo inside the target >/only-here; echo up; " + idle))
	n.AwaitLogs(pod, "up")
	n.Kubectl("debug", pod.Name, "--image="+images.busybox, "--container=debugger", "--target=main", "--profile=general",
		"--", "sh", "-c", "cat /proc/1/root/only-here; "+showNamespaces)
	pod = n.Await(pod, "be debugged", func(pod *v1.Pod) bool {
		return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Terminated != nil
	})
	output := n.Kubectl("logs", pod.Name, "debugger")
	expect.Contains(t, "the debugger's output", output, "inside the target")
	expect.Equal(t, "shared with the target", common(n.exec(pod, showNamespaces), output), "net ipc uts pid")
	expect.Equal(t, "ready", harness.Ready(pod), true)
}
