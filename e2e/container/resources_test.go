package container

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// showLimits prints the container's CPU quota and its memory limit, on cgroup v2 or v1.
const showLimits = `cd /sys/fs/cgroup; echo $(cut -d' ' -f1 cpu.max cpu/cpu.cfs_quota_us memory.max memory/memory.limit_in_bytes 2>/dev/null)`

// cgroupValue reads a file of a group under the node's, by its name on v2 or on v1.
func (n node) cgroupValue(group, v2File, v1File string) string {
	n.T.Helper()
	path := fmt.Sprintf("/sys/fs/cgroup/vkubelet-%s/%s/%s", n.Name, group, v2File)
	if !exists("/sys/fs/cgroup/cgroup.controllers") {
		path = fmt.Sprintf("/sys/fs/cgroup/%s/vkubelet-%s/%s/%s", strings.Split(v1File, ".")[0], n.Name, group, v1File)
	}
	return read(n.T, path)
}

func (n node) memoryLimit(group string) string {
	return n.cgroupValue(group, "memory.max", "memory.limit_in_bytes")
}

func (n node) limited(script string, requests, limits v1.ResourceList) *v1.Pod {
	pod := n.pod(script)
	harness.MainOf(pod).Resources = v1.ResourceRequirements{Requests: requests, Limits: limits}
	return pod
}

func limits(t *testing.T, n node) {
	most := amounts("500m", "64Mi")
	for class, requests := range map[string]v1.ResourceList{"": most, "burstable/": amounts("100m", "32Mi")} {
		pod := n.Run(n.limited(idle, requests, most))
		expect.Equal(t, "the container's limits", n.exec(pod, showLimits), "50000 67108864")
		expect.Equal(t, "the pod's memory limit", n.memoryLimit(class+"pod"+string(pod.UID)), "67108864")
	}
	pod := n.Run(n.pod(idle))
	expect.Equal(t, "a best-effort pod's OOM score", n.exec(pod, "cat /proc/1/oom_score_adj"), "1000")
	expect.Equal(t, "its PID limit", n.cgroupValue("besteffort/pod"+string(pod.UID), "pids.max", "pids.max"), podMaxPIDs)
}

func oomKilled(t *testing.T, n node) {
	for script, want := range map[string]string{
		"exec dd if=/dev/zero of=/dev/null bs=200M count=1": "OOMKilled 137",
		"exit 137": "Error 137",
	} {
		pod := n.Await(n.Create(n.limited(script, nil, amounts("1", "32Mi"))), "end", harness.Finished)
		expect.Equal(t, "ending", harness.Ending(harness.StatusOf(pod, "main").State), want)
	}
}

func pidLimit(t *testing.T, n node) {
	pod := n.Await(n.Create(n.pod("for i in $(seq 150); do sleep 600 & done")), "end", harness.Finished)
	expect.Contains(t, "logs", n.Logs(pod), "can't fork")
}

func resize(t *testing.T, n node) {
	pod := n.Run(n.limited(idle, nil, amounts("500m", "64Mi")))
	for _, step := range []struct{ cpu, memory, want string }{{"800m", "128Mi", "80000 134217728"}, {"300m", "48Mi", "30000 50331648"}} {
		n.Patch(pod, fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "resources": {"requests": %[1]s, "limits": %[1]s}}]}}`,
			fmt.Sprintf(`{"cpu": %q, "memory": %q}`, step.cpu, step.memory)), "resize")
		resized := n.Await(pod, "be resized", func(pod *v1.Pod) bool {
			actual := harness.StatusOf(pod, "main").Resources
			return actual != nil && actual.Limits.Cpu().String() == step.cpu && actual.Limits.Memory().String() == step.memory
		})
		expect.Equal(t, "the container's limits", n.exec(pod, showLimits), step.want)
		expect.Equal(t, "the pod's memory limit", n.memoryLimit("pod"+string(pod.UID)), strings.Fields(step.want)[1])
		expect.Equal(t, "container", harness.StatusOf(resized, "main").ContainerID, harness.StatusOf(pod, "main").ContainerID)
	}
}

func stats(t *testing.T, n node) {
	const held = 30 << 20
	pod := n.pod(fmt.Sprintf("head -c %d /dev/zero >/dev/shm/held; %s", held, idle))
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("light", idle))
	pod = n.Run(pod)
	expect.Eventually(t, "figures that tell the containers apart", func(context.Context) error {
		var summary statsapi.Summary
		expect.NoError(t, json.Unmarshal([]byte(n.Fetch("/stats/summary")), &summary))
		memory := map[string]uint64{}
		for _, p := range summary.Pods {
			for _, c := range p.Containers {
				if p.PodRef.Name == pod.Name && c.Memory != nil && c.CPU != nil && *c.CPU.UsageCoreNanoSeconds > 0 {
					memory[c.Name] = *c.Memory.WorkingSetBytes
				}
			}
		}
		if memory["main"] < held || memory["light"] == 0 || memory["light"] >= held {
			return fmt.Errorf("the working sets are %v", memory)
		}
		return nil
	})
}

func TestReservedResourcesAreKeptFromPods(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_RESERVED_CPU=250m", "VKUBELET_RESERVED_MEMORY=256Mi")
	n.Start()
	status := n.Object().Status
	expect.Equal(t, "reserved millicores", status.Capacity.Cpu().MilliValue()-status.Allocatable.Cpu().MilliValue(), 250)
	expect.Equal(t, "reserved bytes", status.Capacity.Memory().Value()-status.Allocatable.Memory().Value(), 256<<20)
	expect.Equal(t, "the limit on all pods", n.memoryLimit(""), strconv.FormatInt(status.Allocatable.Memory().Value(), 10))
}
