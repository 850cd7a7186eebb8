package kubelet

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/shirou/gopsutil/v4/process"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The init container is the first to start, and the main one has no right to root's files.
func checkFullName(t *testing.T, n *harness.Node) {
	const script = "hostname; hostname -f; hostname -i; grep -c alias /etc/hosts"
	pod := newPod(n, "named", script)
	pod.Spec.Hostname, pod.Spec.Subdomain = "db-0", "db"
	pod.Spec.HostAliases = []v1.HostAlias{{IP: "192.0.2.1", Hostnames: []string{"alias"}}}
	pod.Spec.InitContainers = []v1.Container{{Name: "init", Image: remote.busybox, Command: harness.Shell(script)}}
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
	output := n.Output(pod)
	pod = n.Get(pod)
	want := fmt.Sprintf("db-0\ndb-0.db.%s.svc.cluster.local\n%s\n1\n", n.Name, pod.Status.PodIP)
	expect.Equal(t, "the main container's names", output, want)
	expect.Equal(t, "the init container's names", n.Kubectl("logs", pod.Name, "--container=init"), want)
	for _, event := range n.Events.All() {
		if event.Object.InvolvedObject.UID == pod.UID && event.Object.Reason == "Failed" {
			t.Errorf("the pod has a warning: %s", event.Object.Message)
		}
	}
}

// A new sandbox has a new address. Only a pod whose /etc/hosts is the agent's cannot go on with it.
func checkNewAddress(t *testing.T, n *harness.Node) {
	plain, named := newPod(n, "plain", idle), newPod(n, "readdressed", idle)
	plain.Spec.RestartPolicy, named.Spec.RestartPolicy = v1.RestartPolicyAlways, v1.RestartPolicyAlways
	named.Spec.Subdomain = "db"
	plain, named = n.Run(plain), n.Run(named)
	killSandbox(t, twinOf(t, plain))
	killSandbox(t, twinOf(t, named))
	n.Await(plain, "be Ready at a new address", func(pod *v1.Pod) bool {
		return harness.Restarted(pod) && harness.Ready(pod) && pod.Status.PodIP != plain.Status.PodIP
	})
	expect.Equal(t, "the reason", n.Await(named, "finish", harness.Finished).Status.Reason, "RemoteAddressChanged")
}

func killSandbox(t *testing.T, twin *v1.Pod) {
	t.Helper()
	all, err := process.Processes()
	expect.NoError(t, err)
	for _, p := range all {
		// A process that cannot be read has ended.
		command, _ := p.Cmdline()
		cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.Pid))
		if command == pauseCommand && strings.Contains(string(cgroups), string(twin.UID)) {
			expect.NoError(t, p.Kill())
			return
		}
	}
	t.Fatalf("pod %s has no pause process", twin.Name)
}
